"""Makes Megatron's TransformerConfig for the model."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.config import set_experimental_flag
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.compat.device import quietly
from mcore_qwen35.compat.packages import Backend, has_apex
from mcore_qwen35.compat.versions import VERSION, require_support
from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.layout import Placement
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.attention_kernel import allow_attention_kernels
from mcore_qwen35.model.config_checks import (
    check_flex,
    check_offload,
    check_overlap,
    check_rank_capacity,
    check_settings,
    check_tp_overlap,
    check_transfers,
    expert_ranks,
)


def make_config(
    model: Architecture,
    placement: Placement,
    sizes: Mapping[str, Any],
    dtype: torch.dtype,
    backend: Backend,
    device_type: str,
    asked: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> TransformerConfig:
    """Returns the config, or refuses settings that would fail later or do nothing.

    Args:
        model: The whole model's shape.
        placement: Which stage holds what.
        sizes: The config's fields for the TP, CP, EP and expert TP sizes, and `sequence_parallel`.
        dtype: Of the parameters and activations.
        backend: Whose modules the layers are built from.
        device_type: `cuda`, `cpu`, or `meta` for a model that stands for one on a GPU.
        asked: The fields that the user set. They replace any default.
        defaults: The caller's own defaults for fields, which replace ours.
    """
    check_settings(asked, backend, device_type)
    decided = decided_fields(model, placement, dtype, backend) | dict(sizes)
    our_defaults = _defaults(model, placement, sizes, backend, device_type, asked)
    values = {**our_defaults, **defaults, **asked, **decided}
    values["init_model_with_meta_device"] = device_type == "meta"
    if values.get("moe_token_dispatcher_type") == "flex" or values.get("moe_enable_deepep"):
        check_flex(asked, sizes, dtype)
    if values.get("moe_expert_rank_capacity_factor") is not None:
        check_rank_capacity(values, device_type)
        values.setdefault("moe_use_grouped_tensor", True)
    if values.get("tp_comm_overlap"):
        check_tp_overlap(values, dtype)
    if values.get("fine_grained_activation_offloading"):
        check_offload(asked, placement)
    if values.get("overlap_moe_expert_parallel_comm"):
        check_overlap(model, placement, sizes["expert_model_parallel_size"])
        require_support("megatron.overlap_moe_expert_parallel_comm")
        values["bf16"] = True  # Megatron asks for that, though nothing in its schedule depends on the dtype.
    config = construct(TransformerConfig, "megatron", values)
    config.bf16 = decided["bf16"]
    check_transfers(config)
    return config


def construct(kind: type, section: str, values: Mapping[str, Any]) -> Any:
    """Returns `kind(**values)`, one of Megatron's configs. `section` is its name in a YAML file.

    Megatron checks a config as it is made, and raises exceptions of every kind.
    """
    try:
        with quietly():
            return kind(**values)
    except (AssertionError, ValueError, TypeError, RuntimeError, ImportError) as error:
        reason = " ".join(str(error).split()) or "it gives no reason"
        if section == "megatron":
            template = "megatron-core {version} refuses {megatron_settings}: {reason}"
            raise SettingError(template, version=VERSION, reason=reason) from None
        raise UserError(f"megatron-core {VERSION} refuses the `{section}:` settings: {reason}") from None


def backend_of(config: TransformerConfig) -> Backend:
    """Returns the backend that the config was made for."""
    return "torch" if config.transformer_impl == "local" else "transformer_engine"


def apply_process_settings(config: TransformerConfig) -> None:
    """Applies the settings that affect the whole process. Megatron-Core only records them, for the script to apply."""
    allow_attention_kernels(config)
    if config.moe_token_dispatcher_type == "flex" and config.moe_permute_fusion:
        set_experimental_flag(True)  # One fused kernel then reads DeepEP's indices, in place of three host syncs.
    if config.deterministic_mode:
        os.environ.update(NVTE_ALLOW_NONDETERMINISTIC_ALGO="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")
        torch.use_deterministic_algorithms(True)
    if config.disable_bf16_reduced_precision_matmul:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def decided_fields(model: Architecture, placement: Placement, dtype: torch.dtype, backend: Backend) -> dict[str, Any]:
    """Returns the fields that follow from the arguments, and so can't be asked for."""
    # Megatron accepts only a whole model's layout. A stage builds what its spec lists, whatever this says.
    stages = placement.layout.with_trunk(model.num_layers).as_lists()
    if not placement.has_mtp:
        # The layout's `m` may hold a standalone drafter, of which Megatron knows nothing.
        stages = [[name for name in stage if name != "mtp"] for stage in stages]
    return architecture_fields(model) | {
        "pipeline_model_parallel_size": placement.layout.pp_size,
        "pipeline_model_parallel_layout": [list(stage) for stage in stages],
        "mtp_num_layers": 1 if placement.has_mtp else None,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "transformer_impl": "local" if backend == "torch" else "transformer_engine",
        "perform_initialization": False,
        "hetereogenous_dist_checkpoint": True,
    }


def architecture_fields(model: Architecture) -> dict[str, Any]:
    """Returns the fields that describe the model."""
    values = {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": model.head_dim,
        "ffn_hidden_size": model.intermediate_size,
        "linear_num_key_heads": model.linear_num_key_heads,
        "linear_num_value_heads": model.linear_num_value_heads,
        "linear_key_head_dim": model.linear_key_head_dim,
        "linear_value_head_dim": model.linear_value_head_dim,
        "linear_conv_kernel_dim": model.linear_conv_kernel_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "layernorm_zero_centered_gamma": True,
        "qk_layernorm": True,
        "attention_output_gate": True,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
    }
    experts = model.experts
    if experts:
        values |= {
            "num_moe_experts": experts.num_experts,
            "moe_router_topk": experts.num_experts_per_tok,
            "ffn_hidden_size": experts.moe_intermediate_size,
            "moe_ffn_hidden_size": experts.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": experts.shared_expert_intermediate_size,
            "moe_shared_expert_gate": True,
        }
    return values


def _defaults(
    model: Architecture,
    placement: Placement,
    sizes: Mapping[str, Any],
    backend: Backend,
    device_type: str,
    asked: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the fast choices that are safe on this backend and device."""
    # What is built on the meta device stands for a GPU run.
    on_gpu = device_type != "cpu"
    interleaved = placement.layout.vp_size > 1
    fused = backend == "transformer_engine" and on_gpu
    values: dict[str, Any] = {
        "hidden_dropout": 0.0,
        "attention_dropout": model.attention_dropout,
        "init_method_std": model.initializer_range,
        "bias_activation_fusion": on_gpu and not asked.get("use_te_activation_func"),
        "apply_rope_fusion": fused,
        "gradient_accumulation_fusion": fused or (on_gpu and has_apex()),
        # They overlap with the wgrad GEMM, so they go wrong where that is delayed, or a host freezes the weight.
        "tp_comm_bulk_dgrad": False,
        "tp_comm_bulk_wgrad": False,
        "batch_p2p_comm": not interleaved,
        "batch_p2p_sync": False,  # It stalls the host after each transfer, for a race that torch has long since mended.
        "overlap_p2p_comm": interleaved and on_gpu and not asked.get("batch_p2p_comm"),
    }
    if asked.get("recompute_granularity") == "full":
        values |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if asked.get("variable_seq_lengths"):  # Megatron asks for this dispatcher even of a dense model.
        values["moe_token_dispatcher_type"] = "alltoall"
    if model.experts:
        # With a single expert rank, the all-to-all dispatcher still sorts every token twice more.
        all_to_all = expert_ranks(sizes) > 1 or on_gpu or asked.get("variable_seq_lengths")
        values |= {
            "moe_aux_loss_coeff": model.experts.router_aux_loss_coef,
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": True,
            "moe_permute_fusion": fused,
            "moe_token_dispatcher_type": "alltoall" if all_to_all else "allgather",
        }
    return values
