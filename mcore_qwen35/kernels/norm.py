"""RMSNorm, with an optional SiLU gate, that keeps only its inputs for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """Returns `x / rms(x) * weight * silu(gate)` over the last dimension, computed in at least fp32."""
    return _RmsNorm.apply(x, weight, eps, gate)


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in at least fp32. If it already is, the result is `x` itself and no copy."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    """Returns the dot product over the last dimension, which is kept with size 1."""
    return (a * b).sum(-1, keepdim=True)


def silu_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns SiLU and its derivative from one exponential, where torch's two kernels take one each."""
    sigmoid = x.sigmoid()
    silu = x * sigmoid
    slope = sigmoid.lerp_(sigmoid.new_ones(()), silu)  # sigmoid + silu * (1 - sigmoid)
    return silu, slope


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None) -> Tensor:
        upcast_x = upcast(x)
        mean_square = torch.linalg.vector_norm(upcast_x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        inverse_rms = mean_square.add_(eps).rsqrt_()
        output = (upcast_x * inverse_rms).mul_(weight)
        if gate is not None:
            output.mul_(F.silu(upcast(gate)))
        ctx.save_for_backward(x, weight, inverse_rms, gate)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None]:
        x, weight, inverse_rms, gate = ctx.saved_tensors
        dim = x.shape[-1]
        normed = x * inverse_rms
        grad = upcast(grad)
        if gate is None:
            d_weight_by_row = grad * normed
            d_gate = None
        else:
            silu, slope = silu_and_slope(upcast(gate))
            d_weight_by_row = grad * normed
            grad = silu.mul(grad)
            d_gate = slope.mul_(d_weight_by_row).mul_(weight).to(gate.dtype)
            d_weight_by_row.mul_(silu)
        d_weight_by_row = d_weight_by_row.reshape(-1, dim)
        # The norm removes the part of `grad * weight` that lies along `normed`.
        along_normed = (d_weight_by_row @ weight.to(d_weight_by_row.dtype)).view_as(inverse_rms)
        d_x = (grad * weight).addcmul_(normed, along_normed, value=-1 / dim).mul_(inverse_rms)
        return d_x.to(x.dtype), d_weight_by_row.sum(0).to(weight.dtype), None, d_gate
