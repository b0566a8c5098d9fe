"""Counts a launch's FLOPs as MFU does: GEMMs, and the causal half of attention without its recomputation.

Each formula takes the positional arguments of its kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def _gemm(left: Tensor, right: Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1]


def _accumulating_gemm(total: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    return _gemm(left, right)


def _cublas_gemm(a: Any, transa: bool, b: Any, *_: Any) -> int:
    output_columns: int = math.prod(a.size()[:-1]) if transa else a.size()[-1]
    return 2 * math.prod(b.size()) * output_columns


def _cublas_grouped_gemm(a: Sequence[Any], transa: bool, b: Sequence[Any], *_: Any) -> int:
    return sum(_cublas_gemm(one_a, transa, one_b) for one_a, one_b in zip(a, b, strict=False))


def _grouped_tensor_gemm(a: Any, transa: bool, b: Any, transb: bool, *_: Any) -> int:
    """B's memory is counted whole, with the rows past its last group."""
    output_columns: int = a.logical_shape[1] if transb else a[0].size(0 if transa else 1)
    return 2 * math.prod(b.logical_shape) * output_columns


def _sdpa(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False) -> int:
    whole = 4 * query.numel() * key.shape[-2]
    return whole // 2 if is_causal else whole


def _sdpa_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
) -> int:
    return 2 * _sdpa(query, key, value, dropout, is_causal)


def _packed_attention(query: Tensor, cu_seqlens: Tensor) -> int:
    heads, head_dim = query.shape[-2:]
    return 2 * heads * head_dim * sum(length**2 for length in cu_seqlens.diff().tolist())


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, *_: Any) -> int:
    return _packed_attention(query, cu_seqlens)


def _flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    *_: Any,
) -> int:
    return 2 * _packed_attention(query, cu_seqlens)


def _fused_attention(*arguments: Any) -> int:
    """Releases of Transformer Engine differ in the options that come before these tensors."""
    cu_seqlens, _, query, *_ = (argument for argument in arguments if isinstance(argument, Tensor))
    return _packed_attention(query, cu_seqlens)


def _fused_attention_backward(*arguments: Any) -> int:
    return 2 * _fused_attention(*arguments)


_FORMULAS: dict[str, Callable[..., int]] = {
    "mm": _gemm,
    "bmm": _gemm,
    "_grouped_mm": _gemm,
    "wgrad_gemm_accum_fp32": _gemm,
    "wgrad_gemm_accum_fp16": _gemm,
    "addmm": _accumulating_gemm,
    "addmm_": _accumulating_gemm,
    "baddbmm": _accumulating_gemm,
    "baddbmm_": _accumulating_gemm,
    "generic_gemm": _cublas_gemm,
    "te_general_grouped_gemm": _cublas_grouped_gemm,
    "te_general_grouped_gemm_for_discrete_in": _grouped_tensor_gemm,
    "te_general_grouped_gemm_for_discrete_out": _grouped_tensor_gemm,
    "_scaled_dot_product_flash_attention_for_cpu": _sdpa,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _sdpa_backward,
    "_flash_attention_forward": _flash_attention,
    "_flash_attention_backward": _flash_attention_backward,
    "fused_attn_fwd": _fused_attention,
    "fused_attn_bwd": _fused_attention_backward,
}


def flops_of(kernel: str, arguments: Sequence[Any]) -> int:
    return _FORMULAS[kernel](*arguments) if kernel in _FORMULAS else 0
