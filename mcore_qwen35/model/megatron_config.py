"""Megatron's TransformerConfig for a run."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.config.run import Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.runtime.fields import construct, typed_fields
from mcore_qwen35.runtime.packages import INSTALL_APEX, INSTALL_GPU_EXTRA, Backend, has_apex, is_installed
from mcore_qwen35.runtime.versions import check_p2p

# Settings that only Transformer Engine's modules or kernels carry out.
_NEED_TRANSFORMER_ENGINE = (
    "fp8",
    "fp4",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "cpu_offloading",
    "apply_rope_fusion",
    "moe_permute_fusion",
    "moe_router_fusion",
    "use_te_activation_func",
    "use_te_rng_tracker",
    "symmetric_ar_type",
    "attention_backend",
)
_NEED_A_GPU = (
    "moe_shared_expert_overlap",
    "moe_enable_deepep",
    "use_ring_exchange_p2p",
    "pipeline_model_parallel_comm_backend",
)
_RECOMPUTABLE = {"core_attn", "layernorm", "mlp", "moe", "shared_experts", "moe_act"}


def transformer_config(run: Run, backend: Backend, device_type: str) -> TransformerConfig:
    asked = typed_fields(TransformerConfig, "megatron", run.config.megatron)
    _check_support(asked, run, backend, device_type)
    values = _defaults(run, backend, device_type, asked) | asked | _model(run.architecture) | _run(run, backend)
    config = construct(TransformerConfig, "megatron", values | {"init_model_with_meta_device": device_type == "meta"})
    _check_pipeline(config, run)
    return config


def _model(model: Architecture) -> dict[str, Any]:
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
    if experts := model.experts:
        values |= {
            "num_moe_experts": experts.num_experts,
            "moe_router_topk": experts.num_experts_per_tok,
            "ffn_hidden_size": experts.moe_intermediate_size,
            "moe_ffn_hidden_size": experts.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": experts.shared_expert_intermediate_size,
            "moe_shared_expert_gate": True,
        }
    return values


def _run(run: Run, backend: Backend) -> dict[str, Any]:
    sizes, dtype = run.sizes, getattr(torch, run.config.model.dtype)
    return {
        "pipeline_model_parallel_size": sizes.pp,
        "pipeline_model_parallel_layout": run.placement.layout.as_lists(),
        "tensor_model_parallel_size": sizes.tp,
        "sequence_parallel": sizes.sequence_parallel,
        "context_parallel_size": sizes.cp,
        "expert_model_parallel_size": sizes.ep,
        "expert_tensor_parallel_size": sizes.etp,
        "mtp_num_layers": 1 if run.placement.has_mtp else None,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "transformer_impl": "local" if backend == "torch" else "transformer_engine",
        "perform_initialization": False,
        "hetereogenous_dist_checkpoint": True,
    }


def _defaults(run: Run, backend: Backend, device_type: str, asked: dict[str, Any]) -> dict[str, Any]:
    """The fast choices that are safe on this backend and device. `megatron:` overrides any of them."""
    model, sizes = run.architecture, run.sizes
    # What is built on the meta device stands for a GPU run.
    on_gpu, interleaved = device_type != "cpu", run.placement.layout.vp_size > 1
    fused = backend == "transformer_engine" and on_gpu
    overlap = asked.get("overlap_p2p_comm", interleaved and on_gpu and not asked.get("batch_p2p_comm"))
    values = {
        "hidden_dropout": 0.0,
        "attention_dropout": model.attention_dropout,
        "init_method_std": model.initializer_range,
        "bias_activation_fusion": on_gpu and not asked.get("use_te_activation_func"),
        "apply_rope_fusion": fused,
        "gradient_accumulation_fusion": fused or (on_gpu and has_apex()),
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": overlap,
        # gloo still reads a tensor after an overlapped send returns.
        "deallocate_pipeline_outputs": on_gpu or not overlap,
        "microbatch_group_size_per_vp_stage": choose_group_size(sizes.microbatches, sizes.pp)
        if interleaved
        else sizes.pp,
    }
    if asked.get("recompute_granularity") == "full":
        values |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if model.experts:
        values |= {
            "moe_aux_loss_coeff": model.experts.router_aux_loss_coef,
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": True,
            "moe_permute_fusion": fused,
            # With no ranks to exchange with, all-to-all still sorts every token twice more.
            "moe_token_dispatcher_type": "alltoall" if sizes.ep * sizes.etp > 1 or on_gpu else "allgather",
        }
    return values


def _check_support(asked: dict[str, Any], run: Run, backend: Backend, device_type: str) -> None:
    recomputed = set(asked.get("recompute_modules", ()))
    if unknown := sorted(recomputed - _RECOMPUTABLE):
        raise UserError(f"megatron.recompute_modules holds {unknown[0]}; it takes {', '.join(sorted(_RECOMPUTABLE))}.")
    if asked.get("moe_grouped_gemm") is False:
        raise UserError("megatron.moe_grouped_gemm can't be false: the experts are always grouped. Remove it.")
    if asked.get("moe_shared_expert_overlap") and run.config.train.trainable.has_adapters:
        raise UserError(
            "megatron.moe_shared_expert_overlap would bypass the TP exchanges of LoRA's adapters. Remove it."
        )
    if backend == "torch":
        wanted = [key for key in _NEED_TRANSFORMER_ENGINE if asked.get(key)]
        if wanted := wanted + [
            f"recompute_modules: [{name}]" for name in ("layernorm", "moe_act") if name in recomputed
        ]:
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
    if flex and run.sizes.ep * run.sizes.etp == 1:
        raise UserError("megatron.moe_token_dispatcher_type: flex needs parallel.expert_model_parallel_size above 1.")
    if flex and not is_installed("deep_ep"):
        raise UserError(
            "megatron.moe_token_dispatcher_type: flex needs DeepEP, which is absent. "
            "Build it from its source (see docs/install.md), or use alltoall."
        )
    if asked.get("tp_comm_overlap"):
        raise UserError("megatron.tp_comm_overlap is not supported: the trainer sets up no buffers for it. Remove it.")


def _check_pipeline(config: TransformerConfig, run: Run) -> None:
    sizes, group = run.sizes, config.microbatch_group_size_per_vp_stage
    if run.placement.layout.vp_size == 1:
        if config.overlap_p2p_comm:
            raise UserError("megatron.overlap_p2p_comm needs an interleaved layout. Remove it.")
        return
    check_p2p(config)
    if config.overlap_p2p_comm and config.batch_p2p_comm:
        raise UserError("megatron.overlap_p2p_comm and megatron.batch_p2p_comm exclude each other. Remove one.")
    if not is_valid_group_size(group, sizes.microbatches, sizes.pp):
        raise UserError(
            f"megatron.microbatch_group_size_per_vp_stage {group} leaves a group of fewer than PP ({sizes.pp}) out of "
            f"{sizes.microbatches} micro-batches. Remove it, or use {choose_group_size(sizes.microbatches, sizes.pp)}."
        )
