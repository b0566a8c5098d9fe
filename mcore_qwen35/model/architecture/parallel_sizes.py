"""Checks that the parallel sizes can split a model."""

from collections.abc import Callable

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture

_TP = "parallel.tensor_model_parallel_size"
_CP = "parallel.context_parallel_size"


def check_parallel_sizes(model: Architecture, tp: int, sequence_parallel: bool, cp: int, ep: int, etp: int) -> None:
    _check_heads(model, tp, cp)
    _check_experts(model, ep, etp)
    if model.experts and tp > 1 and not sequence_parallel:
        raise UserError(f"Megatron's MoE layers need parallel.sequence_parallel: true when {_TP} is above 1.")


def _check_heads(model: Architecture, tp: int, cp: int) -> None:
    heads = {"attention heads": model.num_attention_heads}
    if "linear_attention" in model.layer_types:
        heads["GDN key heads"] = model.linear_num_key_heads
    kv_heads = model.num_key_value_heads
    widths = {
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
