"""Megatron's TransformerConfig for a run."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.config.run import Run
from mcore_qwen35.layout.schedule import choose_group_size
from mcore_qwen35.model.megatron_checks import check_asked, check_made, rotates_rows_apart
from mcore_qwen35.runtime.fields import construct, typed_fields
from mcore_qwen35.runtime.packages import Backend, has_apex


def transformer_config(run: Run, backend: Backend, device_type: str) -> TransformerConfig:
    asked = typed_fields(TransformerConfig, "megatron", run.config.megatron)
    check_asked(asked, run, backend, device_type)
    values = _defaults(run, backend, device_type, asked) | asked | _model(run.architecture) | _run(run, backend)
    config = construct(TransformerConfig, "megatron", values | {"init_model_with_meta_device": device_type == "meta"})
    check_made(config, run)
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
        "pipeline_model_parallel_layout": [
            # Megatron knows nothing of a DFlash drafter.
            [name for name in stage if name != "mtp" or run.placement.has_mtp]
            for stage in run.placement.layout.as_lists()
        ],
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
        "apply_rope_fusion": fused and not rotates_rows_apart(run),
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
