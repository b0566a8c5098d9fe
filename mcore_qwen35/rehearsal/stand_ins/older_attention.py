"""The fused attention's bindings as Transformer Engine 2.12 has them. The kernels behind them are the same."""

from types import SimpleNamespace
from typing import Any

import torch
import transformer_engine_torch as tex
from torch import Tensor

from mcore_qwen35.rehearsal.stand_ins import attention
from mcore_qwen35.rehearsal.stand_ins.arguments import refuse, torch_dtype


def _format_of(query: Tensor) -> Any:
    """These bindings take no format for the output, which has the query's."""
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
