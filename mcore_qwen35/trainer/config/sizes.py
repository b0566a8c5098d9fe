"""Parallel and batch sizes, worked out and checked against the model."""

import math
from dataclasses import dataclass, replace

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.parallel_sizes import check_parallel_sizes
from mcore_qwen35.trainer.config.schema import RunConfig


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
    rampup: tuple[int, int, int] | None = None  # the first global batch, its increment, and the samples to grow over

    @property
    def dp(self) -> int:
        return self.world // (self.pp * self.tp * self.cp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.pp * self.ep * self.etp)

    @property
    def microbatches(self) -> int:
        """Returns the forward passes of each data-parallel rank in a step."""
        return self.global_batch // (self.micro_batch * self.dp)

    def after(self, consumed: int) -> "Sizes":
        """Returns the sizes of the step that follows `consumed` samples, as Megatron's ramp-up has them."""
        if not self.rampup:
            return self
        global_batch, _ = self._rampup_at(consumed)
        return replace(self, global_batch=global_batch, rampup=None)

    def steps_until(self, consumed: int, total: float) -> float:
        """Returns the steps from `consumed` samples to `total`. The last may be a fraction of one."""
        steps = 0
        while True:
            size, grows_at = self._rampup_at(consumed)
            if grows_at is None:
                break
            steps_at_size = _ceil_div(grows_at - consumed, size)
            if total - consumed <= steps_at_size * size:
                break
            steps += steps_at_size
            consumed += steps_at_size * size
        return steps + (total - consumed) / size

    def _rampup_at(self, consumed: int) -> tuple[int, int | None]:
        """Returns the global batch after `consumed` samples, and the number of samples at which it next grows."""
        if not self.rampup:
            return self.global_batch, None
        start, increment, samples = self.rampup
        increments = _ceil_div(self.global_batch - start, increment)
        if consumed >= samples or not increments:
            return self.global_batch, None
        done = consumed * increments // samples
        return start + done * increment, _ceil_div((done + 1) * samples, increments)

    def __str__(self) -> str:
        sizes = {"PP": self.pp, "TP": self.tp, "CP": self.cp, "DP": self.dp, "EP": self.ep, "ETP": self.etp}
        shown = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "PP"]
        if self.sequence_parallel:
            shown.append("SP")
        return " ".join(shown)


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def resolve_world(config: RunConfig, pp: int, launched_ranks: int | None) -> int:
    """Returns the world size, once the parallel sizes are known to fit it."""
    parallel = config.parallel
    tp = parallel.tensor_model_parallel_size
    cp = parallel.context_parallel_size
    ep = parallel.expert_model_parallel_size
    etp = parallel.expert_tensor_parallel_size
    fewest = pp * math.lcm(tp * cp, ep * etp)
    wanted = config.cluster.world_size
    if wanted and launched_ranks and wanted != launched_ranks:
        raise UserError(f"cluster.world_size is {wanted}, but {launched_ranks} ranks were launched. Make them agree.")
    world = launched_ranks or wanted or fewest
    needs = f"PP {pp} * TP {tp} * CP {cp}"
    if ep * etp > 1:
        needs += f", and of PP {pp} * EP {ep} * expert TP {etp}"
    _require_multiple("The world size", world, fewest, needs)
    return world


def resolve_sizes(config: RunConfig, model: Architecture, layout: Layout, launched_ranks: int | None) -> Sizes:
    """Returns a training run's sizes, once they are known to fit the model, the sequence and each other."""
    parallel = config.parallel
    tp = parallel.tensor_model_parallel_size
    cp = parallel.context_parallel_size
    ep = parallel.expert_model_parallel_size
    etp = parallel.expert_tensor_parallel_size
    # On one TP rank there is nothing to split, so the same YAML serves any TP.
    sequence_parallel = tp > 1 and parallel.sequence_parallel is not False
    check_parallel_sizes(model, tp, sequence_parallel, cp, ep, etp)
    sizes = Sizes(
        world=resolve_world(config, layout.pp_size, launched_ranks),
        pp=layout.pp_size,
        tp=tp,
        cp=cp,
        ep=ep,
        etp=etp,
        sequence_parallel=sequence_parallel,
        micro_batch=config.train.micro_batch_size,
        global_batch=config.train.global_batch_size,
        rampup=config.train.rampup_batch_size,
    )
    seq_length = config.data.seq_length
    if sequence_parallel:
        _require_multiple(
            "data.seq_length", seq_length, cp * tp, f"CP {cp} * TP {tp}, over which the sequence is split"
        )
    else:
        _require_multiple("data.seq_length", seq_length, cp, "parallel.context_parallel_size")
    _check_batches(sizes, is_interleaved=layout.vp_size > 1)
    return sizes


def _check_batches(sizes: Sizes, is_interleaved: bool) -> None:
    unit = sizes.micro_batch * sizes.dp
    why = f"micro_batch_size {sizes.micro_batch} * DP {sizes.dp}"
    first_name = "train.global_batch_size"
    first = sizes.global_batch  # of the first step, which is the smallest
    _require_multiple(first_name, first, unit, why)
    if sizes.rampup:
        first_name = "train.rampup_batch_size's start"
        first, increment, _ = sizes.rampup
        _require_multiple(first_name, first, unit, why)
        _require_multiple("train.rampup_batch_size's increment", increment, unit, why)
    if first > sizes.global_batch:
        raise UserError(
            f"{first_name} ({first}) is above train.global_batch_size ({sizes.global_batch}), where it ends."
        )
    if is_interleaved and first // unit < sizes.pp:
        raise UserError(
            f"An interleaved layout needs at least PP ({sizes.pp}) micro-batches a step, and {first_name} "
            f"{first} gives {first // unit}. Make it at least {unit * sizes.pp}."
        )


def _require_multiple(name: str, value: int, unit: int, why: str) -> None:
    if value % unit:
        below = value - value % unit
        nearest = " or ".join(str(size) for size in (below, below + unit) if size)
        raise UserError(f"{name} is {value}, not a multiple of {unit} ({why}). Nearest valid: {nearest}.")
