"""The settings that rule out CUDA graphs on any machine. `train` refuses graphs with them, and `plan` offers none."""

from collections.abc import Collection, Mapping
from typing import Any

from mcore_qwen35.bridge.description import ModelDescription

_RANDOM = ("attention_dropout", "hidden_dropout", "moe_input_jitter_eps", "moe_router_force_load_balancing")
_MIXER_PARTS = {"qkv_linear", "core_attn", "attn_proj"}


def conflict_with_graphs(
    modules: Collection[str], fields: Mapping[str, Any], model: ModelDescription, micro_batch: int
) -> str | None:
    """Returns a setting that a replayed graph would get wrong, with the reason, or None.

    Args:
        modules: The names in `cuda_graph_modules`.
        fields: Of Megatron's `TransformerConfig`. One that is absent has its default.
    """
    fields = {"attention_dropout": model.architecture.attention_dropout, **fields}
    has_mixers = "attn" in modules
    has_routers = "moe_router" in modules
    recomputed = fields.get("recompute_modules") if fields.get("recompute_granularity") else None
    recomputes_shared_expert = "shared_experts" in (recomputed or ())
    is_quantised = fields.get("fp8") or fields.get("fp4")
    is_random = any(fields.get(name) for name in _RANDOM)
    conflicts = {
        "images in a micro-batch above 1, for attn: their positions change shape": (
            has_mixers and model.vision and micro_batch > 1
        ),
        "offloading parts of attn: a replay would not start the copies": (
            has_mixers and _MIXER_PARTS.intersection(fields.get("offload_modules") or ())
        ),
        "a language model that isn't trained in full: graphs hold its own weights' passes, and no adapters": (
            model.trainable.language_model != "full"
        ),
        "FP8: a replay would not keep its scales and rounded weights up to date": is_quantised,
        "dropout or a random router: each step seeds new generators, which a graph would not read": is_random,
        "a router loss other than aux_loss, for moe_router: it reads more than the layer's input": (
            has_routers and fields.get("moe_router_load_balancing_type", "aux_loss") not in ("aux_loss", "none")
        ),
        "overlapping or recomputing the shared expert, for moe_router: its graph runs once, in one piece": (
            has_routers and (fields.get("moe_shared_expert_overlap") or recomputes_shared_expert)
        ),
        "cuda_graph_warmup_steps: 0: the order of the graphs is recorded in an eager step": (
            fields.get("cuda_graph_warmup_steps") == 0
        ),
    }
    return next((reason for reason, applies in conflicts.items() if applies), None)
