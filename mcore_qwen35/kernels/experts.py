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
        has_empty_expert = 0 in counts
        return _GroupedGemm.apply(x, ends, weights, has_empty_expert)
    return _GroupedLinear.apply(x, list(counts), weights)


def _has_grouped_kernel(x: Tensor, weights: Tensor) -> bool:
    """Returns whether torch's grouped GEMM can run. It is for bf16 on Hopper and Blackwell."""
    experts, rows, columns = weights.shape
    is_aligned = rows % 8 == 0 and columns % 8 == 0  # to 16 bytes
    fits = x.dtype == torch.bfloat16 and len(x) > 0 and is_aligned and experts < 1024
    return fits and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def scaled_swiglu(projected: Tensor, scales: Tensor) -> Tensor:
    """Returns `silu(gate) * up * scales`, from [tokens, 2 * width] with the gate first, and the router's [tokens]."""
    return _ScaledSwiglu.apply(projected, scales[:, None])


def per_expert_gemm(x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
    """Multiplies [tokens, in] by [experts, in, out] weights, with one GEMM for each expert and no gradient."""
    output = x.new_empty(len(x), weights.shape[-1])
    # In decoding most experts have no token.
    active = [expert for expert, count in enumerate(counts) if count]
    sizes = [counts[expert] for expert in active]
    for expert, rows, out in zip(active, x.split_with_sizes(sizes), output.split_with_sizes(sizes), strict=True):
        torch.mm(rows, weights[expert], out=out)
    return output


class _GroupedGemm(torch.autograd.Function):
    """torch's grouped GEMM, whose own backward pass can't take a gradient that isn't contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weights: Tensor, has_empty_expert: bool) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x if weights.requires_grad else None, ends, weights)
        ctx.has_empty_expert = has_empty_expert
        return torch._grouped_mm(x, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        x, ends, weights = ctx.saved_tensors
        grad = grad.contiguous()
        d_weights = torch._grouped_mm(grad.T, x, ends) if ctx.needs_input_grad[2] else None
        # On Blackwell, some releases of torch leave the gradient of an expert with no tokens unwritten (issue 172439).
        if d_weights is not None and ctx.has_empty_expert and torch.cuda.get_device_capability(x.device)[0] == 10:
            is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
            d_weights.masked_fill_(is_empty[:, None, None], 0)
        d_x = torch._grouped_mm(grad, weights, ends)
        return d_x, None, d_weights, None


class _GroupedLinear(torch.autograd.Function):
    """One GEMM for each expert, where torch has no grouped GEMM."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if weights.requires_grad else None, weights)
        ctx.counts = counts
        return per_expert_gemm(x, counts, weights.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        x, weights = ctx.saved_tensors
        counts = ctx.counts
        d_weights = None
        if ctx.needs_input_grad[2]:
            # For an expert with no tokens, the GEMM of two empty matrices writes zeros.
            d_weights = torch.empty_like(weights)
            for grads, rows, out in zip(grad.T.split(counts, dim=1), x.split(counts), d_weights.unbind(), strict=True):
                torch.mm(grads, rows, out=out)
        d_x = per_expert_gemm(grad, counts, weights)
        return d_x, None, d_weights


class _ScaledSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(projected, scales)
        gate, up = projected.chunk(2, dim=-1)
        return F.silu(gate).mul_(up).mul_(scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        projected, scales = ctx.saved_tensors
        gate, up = projected.chunk(2, dim=-1)
        d_projected = torch.empty_like(projected)
        d_gate, d_up = d_projected.chunk(2, dim=-1)
        silu, slope = silu_and_slope(upcast(gate))
        d_up_unscaled = silu.mul_(grad)
        torch.mul(d_up_unscaled, scales, out=d_up)
        torch.mul(slope.mul_(grad).mul_(up), scales, out=d_gate)
        d_scales = d_up_unscaled.mul_(up).sum(-1, keepdim=True)
        return d_projected, d_scales.to(scales.dtype)
