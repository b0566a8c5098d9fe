"""Checks that the parallel sizes can split a model."""

from collections.abc import Callable
from functools import partial

from mcore_qwen35.errors import SettingError
from mcore_qwen35.model.architecture.language_model import Architecture


def check_parallel_sizes(model: Architecture, tp: int, sequence_parallel: bool, cp: int, ep: int, etp: int) -> None:
    """Refuses a size that can't split the model, and names the nearest that can. `etp` is the experts' TP size."""
    _check_tp_and_cp(model, tp, cp)
    if model.experts:
        _require_divisor("expert_model_parallel_size", ep, model.experts.num_experts, "experts")
        _require_divisor("expert_tensor_parallel_size", etp, model.experts.moe_intermediate_size, "units an expert")
    else:
        _require_one("expert_model_parallel_size", ep)
        _require_one("expert_tensor_parallel_size", etp)
    if model.experts and tp > 1 and not sequence_parallel:
        raise SettingError(
            "Megatron's MoE layers need {parallel}sequence_parallel: true "
            "when {parallel}tensor_model_parallel_size is above 1."
        )


def _check_tp_and_cp(model: Architecture, tp: int, cp: int) -> None:
    """TP splits the heads and the weights' widths. CP splits each TP rank's heads again."""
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

    def kv_problem(size: int) -> str | None:
        if kv_heads % size and size % kv_heads:
            return f"is neither a divisor nor a multiple of the model's {kv_heads} KV heads"
        return None

    def tp_problem(size: int) -> str | None:
        return _division_problem(heads | widths, size) or kv_problem(size)

    def cp_problem(size: int) -> str | None:
        problem = _division_problem(heads, size * tp) or kv_problem(size * tp)
        return f"times TP {tp} {problem}" if problem else None

    _require("tensor_model_parallel_size", tp, model.num_attention_heads, tp_problem)
    _require("context_parallel_size", cp, model.num_attention_heads, cp_problem)


def _division_problem(amounts: dict[str, int], size: int) -> str | None:
    for name, amount in amounts.items():
        if amount % size:
            return f"does not divide the model's {amount} {name}"
    return None


def _require_divisor(key: str, size: int, amount: int, name: str) -> None:
    _require(key, size, amount, partial(_division_problem, {name: amount}))


def _require_one(key: str, size: int) -> None:
    if size > 1:
        raise SettingError(
            "{parallel}{key} is {size}, but the model is dense and has no experts. Set it to 1.", key=key, size=size
        )


def _require(key: str, size: int, largest: int, problem_with: Callable[[int], str | None]) -> None:
    problem = problem_with(size)
    if not problem:
        return
    valid = [other for other in range(1, largest + 1) if not problem_with(other)]
    below = [other for other in valid if other < size]
    above = [other for other in valid if other > size]
    nearest = " or ".join(str(other) for other in below[-1:] + above[:1])
    raise SettingError(
        "{parallel}{key} {size} {problem}. Nearest valid: {nearest}.",
        key=key,
        size=size,
        problem=problem,
        nearest=nearest,
    )
