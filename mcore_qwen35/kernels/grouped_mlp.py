"""SwiGLU experts over tokens that are already sorted by expert: one matrix product an expert."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.norm import row_dot, widened


def grouped_mlp(x: Tensor, counts: Sequence[int], scales: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """x: [tokens, hidden], `counts[e]` of them for expert e; scales: [tokens], the router's weights.

    gate_up: [experts, 2 * width, hidden], gate first; down: [experts, hidden, width].
    """
    return _GroupedMlp.apply(x, list(counts), scales[:, None], gate_up, down)


def _times_weights(x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
    output = x.new_empty(len(x), weights.shape[-1])
    for rows, weight, out in zip(x.split(counts), weights.unbind(), output.split(counts), strict=True):
        torch.mm(rows, weight, out=out)
    return output


def _weight_gradients(grad: Tensor, x: Tensor, counts: list[int]) -> Tensor:
    """An expert with no tokens gets the empty product, which is zero."""
    output = x.new_empty(len(counts), grad.shape[1], x.shape[1])
    for grads, rows, out in zip(grad.T.split(counts, dim=1), x.split(counts), output.unbind(), strict=True):
        torch.mm(grads, rows, out=out)
    return output


class _GroupedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], scales: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        projected = _times_weights(x, counts, gate_up.mT)
        gate, up = projected.chunk(2, dim=-1)
        ctx.save_for_backward(x, scales, gate_up, down, projected)
        ctx.counts = counts
        return _times_weights(F.silu(gate).mul_(up).mul_(scales), counts, down.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, scales, gate_up, down, projected), counts = ctx.saved_tensors, ctx.counts
        gate, up = projected.chunk(2, dim=-1)
        activated = F.silu(gate)
        inner, d_inner = activated * up, _times_weights(grad, counts, down)
        d_scales = row_dot(widened(d_inner), inner).to(scales.dtype)
        d_down = _weight_gradients(grad, inner.mul_(scales), counts)
        d_projected = torch.empty_like(projected)
        d_gate, d_up = d_projected.chunk(2, dim=-1)
        torch.mul(d_inner.mul_(scales), activated, out=d_up)
        torch.ops.aten.silu_backward(d_inner.mul_(up), gate, grad_input=d_gate)
        d_x = _times_weights(d_projected, counts, gate_up)
        return d_x, None, d_scales, _weight_gradients(d_projected, x, counts), d_down
