"""GDN's short depthwise convolution, with its SiLU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.norm import upcast


def causal_conv(x: Tensor, weight: Tensor, documents: Documents | None = None) -> Tensor:
    """Convolves [seq, batch, channels] with [channels, width] taps, of which the current token's is last."""
    return _CausalConv.apply(x, weight, documents.positions if documents and len(documents.lengths) > 1 else None)


def conv_after(window: Tensor, taps: Tensor) -> Tensor:
    """Convolves a [batch, width - 1 + seq, channels] window, earlier tokens first, with [width, channels] taps."""
    x, seq = upcast(window), window.shape[1] - len(taps) + 1
    output = x[:, :seq] * taps[0]
    for index in range(1, len(taps)):
        output.addcmul_(x[:, index : index + seq], taps[index])
    return F.silu(output, inplace=True).to(window.dtype)


def _earlier_taps(weight: Tensor, positions: Tensor | None, seq: int) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Gives each step back its tap, and the tokens whose documents reach that far."""
    for back in range(1, min(weight.shape[1], seq)):
        reaches = None if positions is None else (positions[back:] >= back)[:, None, None]
        yield back, weight[:, -1 - back].contiguous(), reaches


def _masked(x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else x * keep


def _convolve(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    output = x * weight[:, -1].contiguous()
    for back, tap, reaches in _earlier_taps(weight, positions, len(x)):
        output[back:].addcmul_(_masked(x[:-back], reaches), tap)
    return output


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        return F.silu(_convolve(upcast(x), upcast(weight), positions), inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        narrow_x, narrow_weight, positions = ctx.saved_tensors
        x, weight = upcast(narrow_x), upcast(narrow_weight)
        grad = torch.ops.aten.silu_backward(upcast(grad), _convolve(x, weight, positions))
        d_x, d_weight = grad * weight[:, -1].contiguous(), torch.zeros_like(weight)
        d_weight[:, -1] = (grad * x).sum((0, 1))
        for back, tap, reaches in _earlier_taps(weight, positions, len(x)):
            reaching = _masked(grad[back:], reaches)
            d_x[:-back].addcmul_(reaching, tap)
            d_weight[:, -1 - back] = (reaching * x[:-back]).sum((0, 1))
        return d_x.to(narrow_x.dtype), d_weight.to(narrow_weight.dtype), None
