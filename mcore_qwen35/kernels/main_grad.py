"""Adds the gradient of the embedding or the output projection straight into DDP's fp32 buffer.

Each is gigabytes. Handed to autograd, it would be zeroed, written, cast and added again for every micro-batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Returns the buffer to add to, if the weight has one. Autograd is then to be given no gradient for it."""
    buffer = getattr(weight, "main_grad", None)
    if buffer is None or buffer.dtype != torch.float32:
        return None
    may_bypass_autograd = weight.requires_grad and hasattr(weight, "takes_no_gradient")
    return buffer if may_bypass_autograd else None


def allow_no_gradient(weight: Tensor) -> None:
    """Lets a weight's gradient go straight to `main_grad`, past autograd.

    DDP's hook wants a gradient in each backward pass. Where autograd has none, the hook gets a stand-in that takes no
    memory, and is told not to add it.
    """

    def stand_in(grad: Tensor | None) -> None:
        if not hasattr(weight, "grad_added_to_main_grad"):
            return
        has_no_gradient = grad is None and weight.grad is None
        vars(weight).update(grad_added_to_main_grad=has_no_gradient)
        if has_no_gradient:
            weight.grad = weight.new_empty(()).expand_as(weight)

    weight.register_hook(stand_in)
    vars(weight).update(takes_no_gradient=True)


def as_leaf(x: Tensor) -> Tensor:
    """Detaches a tensor for a backward pass inside another. A weight keeps its buffer."""
    leaf = x.detach().requires_grad_(x.requires_grad)
    buffer = main_grad_of(x)
    if buffer is not None:
        vars(leaf).update(main_grad=buffer, takes_no_gradient=True)
    return leaf


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """Looks up the tokens' rows. The backward pass adds to the weight's `main_grad`, if it has one."""
    buffer = main_grad_of(weight)
    return F.embedding(tokens, weight) if buffer is None else _Embedding.apply(tokens, weight, buffer)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.tokens = tokens
        ctx.buffer = buffer
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.buffer.index_add_(0, ctx.tokens.flatten(), grad.float().flatten(0, -2))
        return None, None, None
