"""Experts over tokens that are already sorted by expert: one matrix product an expert."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.norm import silu_and_slope, widened


def grouped_linear(x: Tensor, counts: Sequence[int], weights: Tensor) -> Tensor:
    """x: [tokens, in], `counts[e]` of them for expert e; weights: [experts, out, in]."""
    return _GroupedLinear.apply(x, list(counts), weights)


def scaled_swiglu(projected: Tensor, scales: Tensor) -> Tensor:
    """projected: [tokens, 2 * width], gate first; scales: [tokens], the router's weights."""
    return _ScaledSwiglu.apply(projected, scales[:, None])


def times_weights(x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
    """With no gradient. weights: [experts, in, out]."""
    output = x.new_empty(len(x), weights.shape[-1])
    # In decoding most experts have no token.
    active = [expert for expert, count in enumerate(counts) if count]
    sizes = [counts[expert] for expert in active]
    for expert, rows, out in zip(active, x.split_with_sizes(sizes), output.split_with_sizes(sizes), strict=True):
        torch.mm(rows, weights[expert], out=out)
    return output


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
        silu, slope = silu_and_slope(widened(gate))
        unscaled = silu.mul_(grad)
        torch.mul(unscaled, scales, out=d_up)
        torch.mul(slope.mul_(grad).mul_(up), scales, out=d_gate)
        return d_projected, unscaled.mul_(up).sum(-1, keepdim=True).to(scales.dtype)
