"""Refuses the `megatron:` settings that Megatron would pass over, or fail on only once the run is under way.

In a `SettingError`'s template, `{megatron}` and `{parallel}` are a key's prefix in a YAML file. The library has none.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import is_te_min_version

from mcore_qwen35.compat.packages import (
    INSTALL_APEX,
    INSTALL_GPU_EXTRA,
    Backend,
    has_apex,
    has_grouped_gemm_on_device,
    has_hybrid_ep,
    is_installed,
)
from mcore_qwen35.compat.versions import check_p2p, require_support
from mcore_qwen35.errors import SettingError
from mcore_qwen35.layout import Placement
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.refused import DEEP_EP_RANKS, NEED_TRANSFORMER_ENGINE, RECOMPUTED_ONLY_BY_TE

_NEED_A_GPU = (
    "moe_shared_expert_overlap",
    "moe_enable_deepep",
    "use_ring_exchange_p2p",
    "pipeline_model_parallel_comm_backend",
)
_RECOMPUTABLE = {"core_attn", "layernorm", "mlp", "moe", "shared_experts", "moe_act"}
# The norm before attention is inside its first projection, and so goes with `qkv_linear`.
_OFFLOADABLE = {"qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"}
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
    "offload_modules": "fine_grained_activation_offloading",
    "*_offloaded_*": "fine_grained_activation_offloading",
    "*_offload_*": "fine_grained_activation_offloading",
    "fine_grained_offloading_*": "fine_grained_activation_offloading",
}


def check_settings(asked: Mapping[str, Any], backend: Backend, device_type: str) -> None:
    """Checks the fields that the user set, alone and against the backend and device."""
    recomputed = set(asked.get("recompute_modules", ()))
    _require_known("recompute_modules", recomputed, _RECOMPUTABLE)
    if asked.get("moe_grouped_gemm") is False:
        raise SettingError("{megatron}moe_grouped_gemm can't be false: the experts are always grouped. Remove it.")
    if backend == "torch":
        _check_torch_backend(asked, recomputed)
    if device_type == "cpu":
        _check_cpu(asked)
    check_values(asked)


def _require_known(key: str, given: set[str], known: set[str]) -> None:
    unknown = sorted(given - known)
    if unknown:
        choices = ", ".join(sorted(known))
        raise SettingError(
            "{megatron}{key} holds {name}; it takes {choices}.", key=key, name=unknown[0], choices=choices
        )


def _check_torch_backend(asked: Mapping[str, Any], recomputed: set[str]) -> None:
    need_te = [key for key in NEED_TRANSFORMER_ENGINE if asked.get(key) and asked[key] != "none"]
    need_te += [f"recompute_modules: [{name}]" for name in RECOMPUTED_ONLY_BY_TE if name in recomputed]
    if need_te:
        raise SettingError(
            "{megatron}{setting} needs {backend_is}transformer_engine, and this run's backend is torch. "
            "Remove it, or on a GPU machine {install}.",
            setting=need_te[0],
            install=INSTALL_GPU_EXTRA,
        )
    if asked.get("gradient_accumulation_fusion") and not has_apex():
        raise SettingError(
            "{megatron}gradient_accumulation_fusion on the torch backend needs apex: {install}.", install=INSTALL_APEX
        )


def _check_cpu(asked: Mapping[str, Any]) -> None:
    need_a_gpu = [key for key in _NEED_A_GPU if asked.get(key)]
    if asked.get("moe_token_dispatcher_type") == "flex":
        need_a_gpu.append("moe_token_dispatcher_type: flex")
    if need_a_gpu:
        raise SettingError(
            "{megatron}{setting} needs a GPU, and this process sees none. Remove it.", setting=need_a_gpu[0]
        )


def check_values(asked: Mapping[str, Any]) -> None:
    """Checks what can be known of the user's fields without a backend or a device."""
    for key, value in asked.items():
        for pattern, switch in _SWITCHES.items():
            if fnmatchcase(key, pattern) and not asked.get(switch):
                raise SettingError(
                    "{megatron}{key} has no effect without {megatron}{switch}. Set that too, or remove it.",
                    key=key,
                    switch=switch,
                )
        if _is_out_of_range(key, value):
            raise SettingError("{megatron}{key} is {value}, which is out of range.", key=key, value=value)
    if asked.get("fp8_param"):
        reason = _NO_FP8_WEIGHTS.get(asked.get("fp8_recipe", "delayed"))
        if reason:
            raise SettingError(
                "{megatron}fp8_param needs {megatron}fp8_recipe: tensorwise or blockwise. {reason}", reason=reason
            )
    if asked.get("recompute_num_layers") == 0:
        raise SettingError("{megatron}recompute_num_layers must be at least 1.")
    router_losses = asked.get("moe_router_load_balancing_type", "aux_loss")
    for kind in _as_list(router_losses):
        if kind not in _ROUTER_LOSSES:
            raise SettingError(
                "{megatron}moe_router_load_balancing_type is {kind!r}; it takes {choices}.",
                kind=kind,
                choices=", ".join(_ROUTER_LOSSES),
            )
    if isinstance(asked.get("moe_aux_loss_coeff"), list) and not isinstance(router_losses, list):
        raise SettingError(
            "{megatron}moe_aux_loss_coeff is a list only beside a list of moe_router_load_balancing_type."
        )


def _is_out_of_range(key: str, value: Any) -> bool:
    numbers = [number for number in _as_list(value) if type(number) in (int, float)]
    if not numbers or key == "fp8_margin":  # The margin may be negative.
        return False
    if key.endswith("_dropout") and max(numbers) >= 1:
        return True
    return min(numbers) < 0


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def check_transfers(config: TransformerConfig) -> None:
    """Checks the settings of the pipeline's point-to-point transfers."""
    if config.overlap_p2p_comm and not config.virtual_pipeline_model_parallel_size:
        raise SettingError("{megatron}overlap_p2p_comm needs an interleaved layout. Remove it.")
    check_p2p(config)
    if config.overlap_p2p_comm and config.batch_p2p_comm:
        raise SettingError("{megatron}overlap_p2p_comm and {megatron}batch_p2p_comm exclude each other. Remove one.")


def expert_ranks(sizes: Mapping[str, Any]) -> int:
    """Returns the number of ranks that the experts' all-to-all spans."""
    return int(sizes["expert_model_parallel_size"] * sizes["expert_tensor_parallel_size"])


def check_flex(asked: Mapping[str, Any], sizes: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Checks the flex dispatcher. DeepEP would fail on all but the first of these only in the first forward pass."""
    flex = "{megatron}moe_token_dispatcher_type: flex"
    flex_backend = asked.get("moe_flex_dispatcher_backend", "deepep")
    ranks = expert_ranks(sizes)
    if ranks == 1:
        raise SettingError(flex + " needs {parallel}expert_model_parallel_size above 1.")
    if flex_backend != "ncclep" and not is_installed("deep_ep"):
        raise SettingError(
            flex + " needs DeepEP, which is absent. Build it from its source (see docs/install.md), or use alltoall."
        )
    if flex_backend in ("deepep", "hybridep") and dtype != torch.bfloat16:
        raise SettingError(flex + " needs model.dtype: bfloat16, the only one that DeepEP combines. Or use alltoall.")
    if flex_backend == "hybridep":
        _check_hybrid_ep(asked)
    if flex_backend != "deepep":
        return
    if ranks not in DEEP_EP_RANKS:
        raise SettingError(
            flex + ": DeepEP is configured for {supported} ranks, and EP times expert TP is {ranks}.",
            supported=DEEP_EP_RANKS,
            ranks=ranks,
        )
    if asked.get("deterministic_mode"):
        raise SettingError(
            flex + " refuses deterministic_mode, whose filling of new memory races with DeepEP's stream."
        )


def _check_hybrid_ep(asked: Mapping[str, Any]) -> None:
    hybrid = "{megatron}moe_flex_dispatcher_backend: hybridep"
    if not has_hybrid_ep():
        raise SettingError(hybrid + " needs DeepEP's hybrid-ep branch, and the installed DeepEP is another.")
    if asked.get("variable_seq_lengths") and not asked.get("moe_hybridep_pad_uneven_dispatch_inputs"):
        raise SettingError(
            hybrid + " needs as many tokens on every rank. With variable_seq_lengths, set "
            "{megatron}moe_hybridep_pad_uneven_dispatch_inputs."
        )


def check_rank_capacity(values: Mapping[str, Any], device_type: str) -> None:
    """Checks `moe_expert_rank_capacity_factor` against all of the config's `values`."""
    capacity = "{megatron}moe_expert_rank_capacity_factor"
    require_support("megatron.moe_expert_rank_capacity_factor")
    is_flex = values.get("moe_token_dispatcher_type") == "flex"
    if not is_flex or values.get("moe_flex_dispatcher_backend") != "hybridep":
        raise SettingError(
            capacity + " needs {megatron}moe_token_dispatcher_type: flex, with moe_flex_dispatcher_backend: hybridep."
        )
    if not values["moe_expert_rank_capacity_factor"] >= 1:
        raise SettingError(capacity + " is a multiple of the mean load, so below 1 every step would overflow.")
    if values["expert_tensor_parallel_size"] > 1:
        raise SettingError(capacity + " needs expert TP 1. Megatron's capacity leaves out the other TP ranks' tokens.")
    if values.get("fp8") or values.get("fp4"):
        raise SettingError(
            capacity + " needs bf16 GEMMs. With most FP8 recipes, the host must know the experts' sizes."
        )
    if device_type == "cuda" and not has_grouped_gemm_on_device():
        raise SettingError(
            capacity + " needs a grouped GEMM that reads its sizes on the GPU: Transformer Engine 2.20, with cuBLAS "
            "13.4 on Hopper or 13.3 on Blackwell. Upgrade them, or remove the key."
        )


def check_tp_overlap(values: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Checks `tp_comm_overlap` against all of the config's `values`."""
    if values["tensor_model_parallel_size"] == 1 or not values["sequence_parallel"]:
        raise SettingError(
            "{megatron}tp_comm_overlap needs TP above 1, with sequence_parallel: it hides their collectives."
        )
    if dtype != torch.bfloat16:
        raise SettingError("{megatron}tp_comm_overlap needs model.dtype: bfloat16, the only one that Userbuffers sums.")
    if values.get("delay_wgrad_compute") and (values["tp_comm_bulk_dgrad"] or values["tp_comm_bulk_wgrad"]):
        raise SettingError("{megatron}tp_comm_bulk_* run beside the weight's gradient, which is delayed. Remove them.")


def check_overlap(model: Architecture, placement: Placement, ep: int) -> None:
    """Checks that `overlap_moe_expert_parallel_comm` has something to overlap."""
    overlap = "{megatron}overlap_moe_expert_parallel_comm"
    layout = placement.layout
    if not model.experts or ep == 1:
        raise SettingError(
            overlap + " has no all-to-all to hide unless {parallel}expert_model_parallel_size is above 1."
        )
    if layout.pp_size > 1 and layout.vp_size == 1:
        raise SettingError(
            overlap + " needs an interleaved layout, with a multiple of {pp} stages above {pp}. "
            "Megatron's plain pipeline schedule never runs a forward pass beside a backward pass.",
            pp=layout.pp_size,
        )


def check_offload(asked: Mapping[str, Any], placement: Placement) -> None:
    """Checks `fine_grained_activation_offloading`, and the modules that it is to offload."""
    require_support("megatron.fine_grained_activation_offloading")
    if not is_te_min_version("2.15.0"):
        raise SettingError(
            "{megatron}fine_grained_activation_offloading needs Transformer Engine 2.15 or later. Under the offload's "
            "hooks, an older one loses the marks by which DDP takes a weight's gradient. Upgrade it, or remove the key."
        )
    if placement.frozen_trunk or asked.get("recompute_granularity") == "full":
        raise SettingError(
            "{kind} layers keep no activations for {megatron}fine_grained_activation_offloading to move. Remove it.",
            kind="Frozen" if placement.frozen_trunk else "Fully recomputed",
        )
    _require_known("offload_modules", set(asked.get("offload_modules") or ()), _OFFLOADABLE)
