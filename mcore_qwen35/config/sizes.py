"""Parallel and batch sizes, worked out and checked against the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout

_TP = "parallel.tensor_model_parallel_size"
_CP = "parallel.context_parallel_size"


@dataclass(frozen=True)
class Sizes:
    world: int
    pp: int
    tp: int
    cp: int
    ep: int
    etp: int
    sequence_parallel: bool
    micro_batch: int
    global_batch: int

    @property
    def dp(self) -> int:
        return self.world // (self.pp * self.tp * self.cp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.pp * self.ep * self.etp)

    @property
    def microbatches(self) -> int:
        """Forward passes of each data-parallel rank in a step."""
        return self.global_batch // (self.micro_batch * self.dp)

    def __str__(self) -> str:
        sizes = {"PP": self.pp, "TP": self.tp, "CP": self.cp, "DP": self.dp, "EP": self.ep, "ETP": self.etp}
        shown = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "PP"]
        return " ".join(shown + ["SP"] * self.sequence_parallel)


def resolve_world(config: RunConfig, model: Architecture, pp: int, launched_ranks: int | None) -> int:
    """The world size, once the parallel sizes are known to fit it and the model."""
    parallel = config.parallel
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, etp = parallel.expert_model_parallel_size, parallel.expert_tensor_parallel_size
    _check_heads(model, tp, cp)
    _check_experts(model, ep, etp)
    fewest = pp * math.lcm(tp * cp, ep * etp)
    wanted = config.cluster.world_size
    if wanted and launched_ranks and wanted != launched_ranks:
        raise UserError(f"cluster.world_size is {wanted}, but {launched_ranks} ranks were launched. Make them agree.")
    world = launched_ranks or wanted or fewest
    needs = f"PP {pp} * TP {tp} * CP {cp}" + (f", and of PP {pp} * EP {ep} * expert TP {etp}" if ep * etp > 1 else "")
    _require_multiple("The world size", world, fewest, needs)
    return world


def resolve_sizes(config: RunConfig, model: Architecture, layout: Layout, launched_ranks: int | None) -> Sizes:
    parallel, train = config.parallel, config.train
    pp, tp, cp = layout.pp_size, parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, etp = parallel.expert_model_parallel_size, parallel.expert_tensor_parallel_size
    world = resolve_world(config, model, pp, launched_ranks)
    # On one TP rank there is nothing to split, so the same YAML serves any TP.
    sequence_parallel = tp > 1 and parallel.sequence_parallel is not False
    if model.experts and tp > 1 and not sequence_parallel:
        raise UserError(f"Megatron's MoE layers need parallel.sequence_parallel: true when {_TP} is above 1.")
    pieces = cp * (tp if sequence_parallel else 1)
    why = f"CP {cp} * TP {tp}, over which the sequence is split" if sequence_parallel else _CP
    _require_multiple("data.seq_length", config.data.seq_length, pieces, why)

    dp = world // (pp * tp * cp)
    unit = train.micro_batch_size * dp
    global_batch = train.global_batch_size
    _require_multiple(
        "train.global_batch_size", global_batch, unit, f"micro_batch_size {train.micro_batch_size} * DP {dp}"
    )
    if layout.vp_size > 1 and global_batch // unit < pp:
        raise UserError(
            f"An interleaved layout needs at least PP ({pp}) micro-batches a step, and train.global_batch_size "
            f"{global_batch} gives {global_batch // unit}. Make it at least {unit * pp}."
        )
    return Sizes(world, pp, tp, cp, ep, etp, sequence_parallel, train.micro_batch_size, global_batch)


def _check_heads(model: Architecture, tp: int, cp: int) -> None:
    heads = {"attention heads": model.num_attention_heads}
    if "linear_attention" in model.layer_types:
        heads["GDN key heads"] = model.linear_num_key_heads
    kv_heads = model.num_key_value_heads
    widths = {
        "vocabulary entries": model.vocab_size,
        "hidden units": model.hidden_size,
        "MLP units": model.experts.shared_expert_intermediate_size if model.experts else model.intermediate_size or 0,
        # Above the KV heads, the rows of the fused projection are still split evenly.
        "rows of the QKV projection": 2 * (model.num_attention_heads + kv_heads) * model.head_dim,
    }

    def fault(ways: int, amounts: dict[str, int]) -> str | None:
        for name, amount in amounts.items():
            if amount % ways:
                return f"does not divide the model's {amount} {name}"
        if kv_heads % ways and ways % kv_heads:
            return f"is neither a divisor nor a multiple of the model's {kv_heads} KV heads"
        return None

    limit = model.num_attention_heads
    _require(_TP, tp, limit, lambda size: fault(size, heads | widths))
    _require(_CP, cp, limit, lambda size: (found := fault(size * tp, heads)) and f"times TP {tp} {found}")


def _check_experts(model: Architecture, ep: int, etp: int) -> None:
    for key, size, amount, name in (
        ("expert_model_parallel_size", ep, model.experts and model.experts.num_experts, "experts"),
        ("expert_tensor_parallel_size", etp, model.experts and model.experts.moe_intermediate_size, "units an expert"),
    ):
        if amount:
            _require_divisor(f"parallel.{key}", size, amount, name)
        elif size > 1:
            raise UserError(f"parallel.{key} is {size}, but the model is dense and has no experts. Set it to 1.")


def _require_divisor(key: str, size: int, amount: int, name: str) -> None:
    _require(key, size, amount, lambda ways: f"does not divide the model's {amount} {name}" if amount % ways else None)


def _require(key: str, size: int, limit: int, fault: Callable[[int], str | None]) -> None:
    if found := fault(size):
        working = [other for other in range(1, limit + 1) if not fault(other)]
        nearest = [other for other in working if other < size][-1:] + [other for other in working if other > size][:1]
        raise UserError(f"{key} {size} {found}. Nearest valid: {' or '.join(map(str, nearest))}.")


def _require_multiple(name: str, value: int, unit: int, why: str) -> None:
    if value % unit:
        below = value - value % unit
        nearest = " or ".join(str(size) for size in (below, below + unit) if size)
        raise UserError(f"{name} is {value}, not a multiple of {unit} ({why}). Nearest valid: {nearest}.")
