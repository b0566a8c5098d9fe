"""Experts over tokens that are already sorted by expert."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.norm import silu_and_slope, upcast


def grouped_linear(x: Tensor, counts: Sequence[int], weights: Tensor) -> Tensor:
    """Multiplies [tokens, in], of which expert e has `counts[e]`, by [experts, out, in] weights."""
    if _has_grouped_kernel(x, weights):
        ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(x.device, non_blocking=True)
        return _OneGroupedProduct.apply(x, ends, weights, 0 in counts)
    return _GroupedLinear.apply(x, list(counts), weights)


def _has_grouped_kernel(x: Tensor, weights: Tensor) -> bool:
    """torch's is for bf16 on Hopper and Blackwell, with rows of whole 16-byte words and fewer than 1,024 groups."""
    experts, rows, columns = weights.shape
    fits = x.dtype == torch.bfloat16 and len(x) > 0 and rows % 8 == columns % 8 == 0 and experts < 1024
    return fits and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def scaled_swiglu(projected: Tensor, scales: Tensor) -> Tensor:
    """Takes [tokens, 2 * width] with the gate first, and the router's [tokens] weights."""
    return _ScaledSwiglu.apply(projected, scales[:, None])


def times_weights(x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
    """Multiplies by [experts, in, out] weights, with no gradient."""
    output = x.new_empty(len(x), weights.shape[-1])
    # In decoding most experts have no token.
    active = [expert for expert, count in enumerate(counts) if count]
    sizes = [counts[expert] for expert in active]
    for expert, rows, out in zip(active, x.split_with_sizes(sizes), output.split_with_sizes(sizes), strict=True):
        torch.mm(rows, weights[expert], out=out)
    return output


class _OneGroupedProduct(torch.autograd.Function):
    """torch's own backward pass can't take a gradient that isn't contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weights: Tensor, has_empty_expert: bool) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x if weights.requires_grad else None, ends, weights)
        ctx.has_empty_expert = has_empty_expert
        return torch._grouped_mm(x, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        (x, ends, weights), grad = ctx.saved_tensors, grad.contiguous()
        d_weights = torch._grouped_mm(grad.T, x, ends) if ctx.needs_input_grad[2] else None
        # On Blackwell, some releases of torch leave the gradient of an expert with no tokens unwritten (issue 172439).
        if d_weights is not None and ctx.has_empty_expert and torch.cuda.get_device_capability(x.device)[0] == 10:
            is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
            d_weights.masked_fill_(is_empty[:, None, None], 0)
        return torch._grouped_mm(grad, weights, ends), None, d_weights, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if weights.requires_grad else None, weights)
        ctx.counts = counts
        return times_weights(x, counts, weights.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (x, weights), counts, d_weights = ctx.saved_tensors, ctx.counts, None
        if ctx.needs_input_grad[2]:
            # An expert with no tokens gets the empty product, which is zero.
            d_weights = torch.empty_like(weights)
            for grads, rows, out in zip(grad.T.split(counts, dim=1), x.split(counts), d_weights.unbind(), strict=True):
                torch.mm(grads, rows, out=out)
        return times_weights(grad, counts, weights), None, d_weights


class _ScaledSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(projected, scales)
        gate, up = projected.chunk(2, dim=-1)
        return F.silu(gate).mul_(up).mul_(scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        projected, scales = ctx.saved_tensors
        (gate, up), d_projected = projected.chunk(2, dim=-1), torch.empty_like(projected)
        d_gate, d_up = d_projected.chunk(2, dim=-1)
        silu, slope = silu_and_slope(upcast(gate))
        unscaled = silu.mul_(grad)
        torch.mul(unscaled, scales, out=d_up)
        torch.mul(slope.mul_(grad).mul_(up), scales, out=d_gate)
        return d_projected, unscaled.mul_(up).sum(-1, keepdim=True).to(scales.dtype)
