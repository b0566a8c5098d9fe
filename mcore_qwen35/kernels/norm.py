"""RMSNorm, with an optional SiLU gate, that keeps only its inputs for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """`x / rms(x) * weight * silu(gate)` over the last dimension, computed in at least fp32."""
    return _RmsNorm.apply(x, weight, eps, gate)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None) -> Tensor:
        wide = widened(x)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        output = (wide * scale).mul_(weight)
        if gate is not None:
            output.mul_(F.silu(widened(gate)))
        ctx.save_for_backward(x, weight, scale, gate)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None]:
        x, weight, scale, gate = ctx.saved_tensors
        normed, grad, d_gate = x * scale, widened(grad), None
        if gate is not None:
            wide_gate = widened(gate)
            d_gate = torch.ops.aten.silu_backward((grad * normed).mul_(weight), wide_gate).to(gate.dtype)
            grad = F.silu(wide_gate).mul_(grad)
        product = (grad * normed).reshape(-1, x.shape[-1])
        along = (product @ weight.to(product.dtype)).view_as(scale)
        d_x = (grad * weight).addcmul_(normed, along, value=-1 / x.shape[-1]).mul_(scale)
        return d_x.to(x.dtype), product.sum(0).to(weight.dtype), None, d_gate
