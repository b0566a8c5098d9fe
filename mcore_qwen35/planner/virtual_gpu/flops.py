"""Counts a launch's FLOPs as MFU does: matrix products, and attention's causal half without its recomputing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def _product(left: Tensor, right: Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1]


def _cublas(a: Any, transa: bool, b: Any, *_: Any) -> int:
    return 2 * math.prod(b.size()) * (math.prod(a.size()[:-1]) if transa else a.size()[-1])


def _attention(query: Tensor, key: Tensor, is_causal: bool) -> int:
    return (2 if is_causal else 4) * query.numel() * key.shape[-2]


def _over_documents(query: Tensor, bounds: Tensor) -> int:
    return 2 * query.shape[-2] * query.shape[-1] * sum(length**2 for length in bounds.diff().tolist())


def _fused_attention(*arguments: Any) -> int:
    """Releases of Transformer Engine differ in the options that come before these tensors."""
    bounds, _, query, *_ = (argument for argument in arguments if isinstance(argument, Tensor))
    return _over_documents(query, bounds)


_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), _product),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), lambda _, *factors: _product(*factors)),
    **dict.fromkeys(("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"), _product),
    "generic_gemm": _cublas,
    "te_general_grouped_gemm": lambda a, transa, b, *_: sum(map(_cublas, a, [transa] * len(a), b)),
    "_scaled_dot_product_flash_attention_for_cpu": lambda *x: _attention(x[0], x[1], any(x[4:5])),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda *x: 2 * _attention(x[1], x[2], x[7]),
    "_flash_attention_forward": lambda *x: _over_documents(x[0], x[3]),
    "_flash_attention_backward": lambda *x: 2 * _over_documents(x[1], x[6]),
    "fused_attn_fwd": _fused_attention,
    "fused_attn_bwd": lambda *x: 2 * _fused_attention(*x),
}


def flops_of(kernel: str, arguments: Sequence[Any]) -> int:
    return _FORMULAS[kernel](*arguments) if kernel in _FORMULAS else 0
