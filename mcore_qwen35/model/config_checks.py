"""Refuses the `megatron:` settings that Megatron would pass over, or fail on only once the run is under way."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import is_te_min_version

from mcore_qwen35.compat.packages import INSTALL_APEX, INSTALL_GPU_EXTRA, Backend, has_apex, is_installed
from mcore_qwen35.compat.versions import check_p2p, require_support
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Placement
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.refused import NEED_TRANSFORMER_ENGINE, RECOMPUTED_ONLY_BY_TE

_NEED_A_GPU = (
    "moe_shared_expert_overlap",
    "moe_enable_deepep",
    "use_ring_exchange_p2p",
    "pipeline_model_parallel_comm_backend",
)
_RECOMPUTABLE = {"core_attn", "layernorm", "mlp", "moe", "shared_experts", "moe_act"}
# The norm before attention is inside its first projection, and so goes with `qkv_linear`.
_OFFLOADABLE = {"qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"}
_DEEP_EP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_ROUTER_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
_NO_FP8_WEIGHTS = {
    "delayed": "The delayed recipe has no history yet when weights are loaded, and would round them at a scale of 1.",
    "mxfp8": "MXFP8 weights are gathered through the gradients' buffer, which this trainer doesn't arrange.",
}
# Settings that Megatron passes over unless another is on.
_SWITCHES = {
    "fp8_*": "fp8",
    "fp4_*": "fp4",
    "recompute_[mn]*": "recompute_granularity",
    "cpu_offloading_*": "cpu_offloading",
    "cuda_graph_[mw]*": "cuda_graph_impl",
    **dict.fromkeys(
        ("offload_modules", "*_offloaded_*", "*_offload_*", "fine_grained_offloading_*"),
        "fine_grained_activation_offloading",
    ),
}


def check_settings(asked: Mapping[str, Any], backend: Backend, device_type: str) -> None:
    _check_support(asked, backend, device_type)
    check_values(asked)


def check_transfers(config: TransformerConfig) -> None:
    if config.overlap_p2p_comm and not config.virtual_pipeline_model_parallel_size:
        raise UserError("megatron.overlap_p2p_comm needs an interleaved layout. Remove it.")
    check_p2p(config)
    if config.overlap_p2p_comm and config.batch_p2p_comm:
        raise UserError("megatron.overlap_p2p_comm and megatron.batch_p2p_comm exclude each other. Remove one.")


def check_flex(asked: Mapping[str, Any], sizes: Mapping[str, Any], dtype: torch.dtype) -> None:
    """DeepEP would fail on all but the first of these only in the first forward pass."""
    key, kind = "megatron.moe_token_dispatcher_type: flex", asked.get("moe_flex_dispatcher_backend", "deepep")
    if (ranks := expert_ranks(sizes)) == 1:
        raise UserError(f"{key} needs parallel.expert_model_parallel_size above 1.")
    if kind != "ncclep" and not is_installed("deep_ep"):
        raise UserError(
            f"{key} needs DeepEP, which is absent. Build it from its source (see docs/install.md), or use alltoall."
        )
    if kind == "deepep" and dtype != torch.bfloat16:
        raise UserError(f"{key} needs model.dtype: bfloat16, the only one that DeepEP combines. Or use alltoall.")
    if kind == "deepep" and ranks not in _DEEP_EP_RANKS:
        raise UserError(f"{key}: DeepEP is configured for {_DEEP_EP_RANKS} ranks, and EP times expert TP is {ranks}.")
    if kind == "deepep" and asked.get("deterministic_mode"):
        raise UserError(f"{key} refuses deterministic_mode, whose filling of new memory races with DeepEP's stream.")


def check_tp_overlap(values: Mapping[str, Any], dtype: torch.dtype) -> None:
    if values["tensor_model_parallel_size"] == 1 or not values["sequence_parallel"]:
        raise UserError("megatron.tp_comm_overlap needs TP above 1, with sequence_parallel: it hides their exchanges.")
    if dtype != torch.bfloat16:
        raise UserError("megatron.tp_comm_overlap needs model.dtype: bfloat16, the only one that Userbuffers sums.")
    if values.get("delay_wgrad_compute") and (values["tp_comm_bulk_dgrad"] or values["tp_comm_bulk_wgrad"]):
        raise UserError("megatron.tp_comm_bulk_* run beside the weight's gradient, which is delayed. Remove them.")


def check_overlap(model: Architecture, placement: Placement, ep: int) -> None:
    key, layout = "megatron.overlap_moe_expert_parallel_comm", placement.layout
    if not model.experts or ep == 1:
        raise UserError(f"{key} has no all-to-all to hide unless parallel.expert_model_parallel_size is above 1.")
    if layout.pp_size > 1 and layout.vp_size == 1:
        raise UserError(
            f"{key} needs an interleaved layout, with a multiple of {layout.pp_size} stages above {layout.pp_size}. "
            "Megatron's plain pipeline schedule never runs a forward pass beside a backward pass."
        )


def check_offload(asked: Mapping[str, Any], placement: Placement) -> None:
    key = "megatron.fine_grained_activation_offloading"
    require_support(key)
    if not is_te_min_version("2.15.0"):
        raise UserError(
            f"{key} needs Transformer Engine 2.15 or later. Under the offload's hooks, an older one loses the marks "
            "by which DDP takes a weight's gradient. Upgrade it, or remove the key."
        )
    if placement.frozen_trunk or asked.get("recompute_granularity") == "full":
        kept = "Frozen" if placement.frozen_trunk else "Fully recomputed"
        raise UserError(f"{kept} layers keep no activations for {key} to move. Remove it.")
    if unknown := sorted(set(asked.get("offload_modules") or ()) - _OFFLOADABLE):
        raise UserError(f"megatron.offload_modules holds {unknown[0]}; it takes {', '.join(sorted(_OFFLOADABLE))}.")


def expert_ranks(sizes: Mapping[str, Any]) -> int:
    return int(sizes["expert_model_parallel_size"] * sizes["expert_tensor_parallel_size"])


def check_values(asked: Mapping[str, Any]) -> None:
    for key, value in asked.items():
        for pattern, switch in _SWITCHES.items():
            if fnmatchcase(key, pattern) and not asked.get(switch):
                raise UserError(f"megatron.{key} has no effect without megatron.{switch}. Set that too, or remove it.")
        numbers = [number for number in _as_list(value) if type(number) in (int, float)]
        if numbers and (min(numbers) < 0 or (key.endswith("_dropout") and max(numbers) >= 1)) and key != "fp8_margin":
            raise UserError(f"megatron.{key} is {value}, which is out of range.")
    if asked.get("fp8_param") and (why := _NO_FP8_WEIGHTS.get(asked.get("fp8_recipe", "delayed"))):
        raise UserError(f"megatron.fp8_param needs megatron.fp8_recipe: tensorwise or blockwise. {why}")
    if asked.get("recompute_num_layers") == 0:
        raise UserError("megatron.recompute_num_layers must be at least 1.")
    kinds = asked.get("moe_router_load_balancing_type", "aux_loss")
    if unknown := [kind for kind in _as_list(kinds) if kind not in _ROUTER_LOSSES]:
        raise UserError(
            f"megatron.moe_router_load_balancing_type is {unknown[0]!r}; it takes {', '.join(_ROUTER_LOSSES)}."
        )
    if isinstance(asked.get("moe_aux_loss_coeff"), list) and not isinstance(kinds, list):
        raise UserError("megatron.moe_aux_loss_coeff is a list only beside a list of moe_router_load_balancing_type.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_support(asked: Mapping[str, Any], backend: Backend, device_type: str) -> None:
    recomputed = set(asked.get("recompute_modules", ()))
    if unknown := sorted(recomputed - _RECOMPUTABLE):
        raise UserError(f"megatron.recompute_modules holds {unknown[0]}; it takes {', '.join(sorted(_RECOMPUTABLE))}.")
    if asked.get("moe_grouped_gemm") is False:
        raise UserError("megatron.moe_grouped_gemm can't be false: the experts are always grouped. Remove it.")
    if backend == "torch":
        wanted = [key for key in NEED_TRANSFORMER_ENGINE if asked.get(key) and asked[key] != "none"]
        if wanted := wanted + [f"recompute_modules: [{name}]" for name in RECOMPUTED_ONLY_BY_TE if name in recomputed]:
            raise UserError(
                f"megatron.{wanted[0]} needs model.backend: transformer_engine, and this run's backend is torch. "
                f"Remove it, or on a GPU machine {INSTALL_GPU_EXTRA}."
            )
        if asked.get("gradient_accumulation_fusion") and not has_apex():
            raise UserError(f"megatron.gradient_accumulation_fusion on the torch backend needs apex: {INSTALL_APEX}.")
    flex = asked.get("moe_token_dispatcher_type") == "flex"
    if device_type == "cpu" and (
        wanted := [key for key in _NEED_A_GPU if asked.get(key)] + ["moe_token_dispatcher_type: flex"] * flex
    ):
        raise UserError(f"megatron.{wanted[0]} needs a GPU, and this process sees none. Remove it.")
