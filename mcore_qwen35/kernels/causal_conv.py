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
    positions = documents.positions if documents and len(documents.lengths) > 1 else None
    return _CausalConv.apply(x, weight, positions)


def conv_after(window: Tensor, taps: Tensor) -> Tensor:
    """Convolves a [batch, width - 1 + seq, channels] window, earlier tokens first, with [width, channels] taps."""
    x = upcast(window)
    seq = window.shape[1] - len(taps) + 1
    output = x[:, :seq] * taps[0]
    for index in range(1, len(taps)):
        output.addcmul_(x[:, index : index + seq], taps[index])
    return F.silu(output, inplace=True).to(window.dtype)


def _earlier_taps(weight: Tensor, positions: Tensor | None, seq: int) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Yields each distance back, its tap, and a mask of the tokens whose documents reach that far back."""
    width = weight.shape[1]
    for back in range(1, min(width, seq)):
        in_document = None if positions is None else (positions[back:] >= back)[:, None, None]
        tap = weight[:, -1 - back].contiguous()
        yield back, tap, in_document


def _masked(x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else x * keep


def _convolve(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    output = x * weight[:, -1].contiguous()
    for back, tap, in_document in _earlier_taps(weight, positions, len(x)):
        output[back:].addcmul_(_masked(x[:-back], in_document), tap)
    return output


class _CausalConv(torch.autograd.Function):
    """Saves only its inputs. The backward pass convolves again for SiLU's derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        convolved = _convolve(upcast(x), upcast(weight), positions)
        return F.silu(convolved, inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        saved_x, saved_weight, positions = ctx.saved_tensors
        x = upcast(saved_x)
        weight = upcast(saved_weight)
        grad = torch.ops.aten.silu_backward(upcast(grad), _convolve(x, weight, positions))
        d_x = grad * weight[:, -1].contiguous()
        d_weight = torch.zeros_like(weight)
        d_weight[:, -1] = (grad * x).sum((0, 1))
        for back, tap, in_document in _earlier_taps(weight, positions, len(x)):
            later_grad = _masked(grad[back:], in_document)
            d_x[:-back].addcmul_(later_grad, tap)
            d_weight[:, -1 - back] = (later_grad * x[:-back]).sum((0, 1))
        return d_x.to(saved_x.dtype), d_weight.to(saved_weight.dtype), None
