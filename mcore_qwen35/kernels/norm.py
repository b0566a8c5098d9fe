"""RMSNorm, with an optional SiLU gate, that keeps only its inputs for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """Returns `x / rms(x) * weight * silu(gate)` over the last dimension, computed in at least fp32."""
    return _RmsNorm.apply(x, weight, eps, gate)


def upcast(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def silu_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
    """Computes both from one exponential, where torch's forward and backward kernels take one each."""
    sigmoid = x.sigmoid()
    silu = x * sigmoid
    return silu, sigmoid.lerp_(sigmoid.new_ones(()), silu)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None) -> Tensor:
        wide = upcast(x)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        output = (wide * scale).mul_(weight)
        if gate is not None:
            output.mul_(F.silu(upcast(gate)))
        ctx.save_for_backward(x, weight, scale, gate)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None]:
        x, weight, scale, gate = ctx.saved_tensors
        normed, grad, d_gate = x * scale, upcast(grad), None
        if gate is not None:
            silu, slope = silu_and_slope(upcast(gate))
            product, grad = grad * normed, silu.mul(grad)
            d_gate = slope.mul_(product).mul_(weight).to(gate.dtype)
            product.mul_(silu)
        else:
            product = grad * normed
        product = product.reshape(-1, x.shape[-1])
        along = (product @ weight.to(product.dtype)).view_as(scale)
        d_x = (grad * weight).addcmul_(normed, along, value=-1 / x.shape[-1]).mul_(scale)
        return d_x.to(x.dtype), product.sum(0).to(weight.dtype), None, d_gate
