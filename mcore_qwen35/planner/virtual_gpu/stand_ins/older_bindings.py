"""The bindings that take other arguments in Transformer Engine 2.12. The kernels behind them are the same."""

from types import SimpleNamespace
from typing import Any

import torch
import transformer_engine_torch as tex
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.stand_ins import attention, router
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, torch_dtype


def _format_of(query: Tensor) -> Any:
    """The attention's bindings take no format for the output, which has the query's."""
    is_packed = query.dim() == 3
    return tex.NVTE_QKV_Format.NVTE_THD if is_packed else tex.NVTE_QKV_Format.NVTE_SBHD


def get_fused_attn_backend(
    is_training: bool,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    p_dropout: float,
    num_attn_heads: int,
    num_gqa_groups: int,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size_left: int,
    window_size_right: int,
    return_max_logit: bool,
    cuda_graph: bool,
    deterministic: bool,
) -> Any:
    refuse(kv_dtype=kv_dtype != q_dtype)
    parameters = SimpleNamespace(qkv_dtype=q_dtype, head_dim_qk=head_dim_qk, head_dim_v=head_dim_v)
    backend, _ = attention.get_fused_attn_backend(parameters)
    return backend


def fused_attn_fwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    is_training: bool,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: list[int],
    bottom_right_diagonal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    fake_dtype: torch.dtype,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    page_table_k: Tensor | None,
    page_table_v: Tensor | None,
    s_quantizer: Any,
    o_quantizer: Any,
    Bias: Tensor | None,
    SoftmaxOffset: Tensor | None,
    rng_gen: Any,
    rng_elts_per_thread: int,
    return_max_logit: bool,
    cuda_graph: bool,
) -> list[Tensor]:
    arguments = dict(locals())
    return attention.fused_attn_fwd(**arguments, o_format=_format_of(Q), qkv_scale_inv_format=None)


def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: list[int],
    bottom_right_diagonal: bool,
    deterministic: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    output: Tensor,
    dO: Tensor,
    fake_dtype: torch.dtype,
    dqkv_type: Any,
    Aux_CTX_Tensors: list[Tensor],
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    s_quantizer: Any,
    dp_quantizer: Any,
    dqkv_quantizer: Any,
    cuda_graph: bool,
) -> list[Tensor | None]:
    arguments = dict(locals())
    del arguments["dqkv_type"]
    refuse(dqkv_type=torch_dtype(dqkv_type) != Q.dtype)
    return attention.fused_attn_bwd(
        **arguments,
        o_format=_format_of(Q),
        do_format=_format_of(Q),
        dqkv_layout=qkv_layout,
        qkv_scale_inv_format=None,
        do_scale_inv_format=None,
    )


def fused_topk_with_score_function_fwd(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return router.fused_topk_with_score_function_fwd(
        logits, topk, use_pre_softmax, num_groups, group_topk, scaling_factor, score_function, expert_bias
    )


def fused_topk_with_score_function_bwd(
    num_tokens: int,
    num_experts: int,
    routing_map: Tensor,
    intermediate_output: Tensor,
    grad_probs: Tensor,
    topk: int,
    use_pre_softmax: bool,
    scaling_factor: float | None,
    score_function: str,
) -> Tensor:
    grad_logits = grad_probs.new_empty(num_tokens, num_experts)
    router.fused_topk_with_score_function_bwd(
        routing_map, intermediate_output, grad_probs, grad_logits, topk, use_pre_softmax, scaling_factor, score_function
    )
    return grad_logits


def fused_score_for_moe_aux_loss_fwd(logits: Tensor, topk: int, score_function: str) -> tuple[Tensor, Tensor, Tensor]:
    return router.fused_score_for_moe_aux_loss_fwd(logits, topk, score_function)


def fused_score_for_moe_aux_loss_bwd(
    num_tokens: int, num_experts: int, intermediate_output: Tensor, grad_scores: Tensor, topk: int, score_function: str
) -> Tensor:
    grad_logits = grad_scores.new_empty(num_tokens, num_experts)
    router.fused_score_for_moe_aux_loss_bwd(intermediate_output, grad_scores, grad_logits, topk, score_function)
    return grad_logits
