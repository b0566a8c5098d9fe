"""The shared expert's gate: one dot product for each token, whose sigmoid scales the expert's output."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # the elements that a program holds at a time, unless one token has more
_TILES = 8  # the tiles that one program of the backward pass takes in turn


def shared_gate(expert_output: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """Computes `reference.shared_gate`."""
    return _SharedGate.apply(expert_output.contiguous(), hidden.contiguous(), weight)


class _Sizes(NamedTuple):
    """The kernels' last arguments."""

    tokens: int
    width: int
    block: int  # the power of two that holds `width`
    rows: int  # the tokens of a tile


def _sizes(hidden: Tensor) -> _Sizes:
    width = hidden.shape[-1]
    block = triton.next_power_of_2(width)
    return _Sizes(hidden.numel() // width, width, block, max(1, _TILE // block))


class _SharedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expert_output: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        sizes = _sizes(hidden)
        programs = triton.cdiv(sizes.tokens, sizes.rows)
        output = torch.empty_like(expert_output)
        _shared_gate_forward[programs,](expert_output, hidden, weight, output, *sizes, num_warps=8)
        ctx.save_for_backward(expert_output, hidden, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        expert_output, hidden, weight = ctx.saved_tensors
        sizes = _sizes(hidden)
        programs = triton.cdiv(sizes.tokens, _TILES * sizes.rows)
        d_expert_output = torch.empty_like(expert_output)
        d_hidden = torch.empty_like(hidden)
        parts = hidden.new_empty(programs, sizes.width, dtype=torch.float32)
        inputs = (expert_output, hidden, weight, grad.contiguous())
        _shared_gate_backward[programs,](*inputs, d_expert_output, d_hidden, parts, *sizes, _TILES, num_warps=8)
        return d_expert_output, d_hidden, parts.sum(0, keepdim=True)


@triton.jit(do_not_specialize=["tokens"])
def _shared_gate_forward(
    expert_output: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * rows + tl.arange(0, rows)[:, None]).to(tl.int64)
    channel = tl.arange(0, block)[None, :]
    is_present = (token < tokens) & (channel < width)
    place = token * width + channel
    weights = tl.load(weight + channel, channel < width, other=0).to(tl.float32)
    states = tl.load(hidden + place, is_present, other=0).to(tl.float32)
    score = tl.sigmoid(tl.sum(states * weights, axis=1, keep_dims=True))
    tl.store(output + place, score * tl.load(expert_output + place, is_present, other=0).to(tl.float32), is_present)


@triton.jit(do_not_specialize=["tokens"])
def _shared_gate_backward(
    expert_output: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    d_output: tl.tensor,
    d_expert_output: tl.tensor,
    d_hidden: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    rows: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    channel = tl.arange(0, block)[None, :]
    weights = tl.load(weight + channel, channel < width, other=0).to(tl.float32)
    d_weights = tl.zeros((rows, block), tl.float32)
    for tile in range(tiles):
        token = ((tl.program_id(0) * tiles + tile) * rows + tl.arange(0, rows)[:, None]).to(tl.int64)
        is_present = (token < tokens) & (channel < width)
        place = token * width + channel
        states = tl.load(hidden + place, is_present, other=0).to(tl.float32)
        values = tl.load(expert_output + place, is_present, other=0).to(tl.float32)
        grad = tl.load(d_output + place, is_present, other=0).to(tl.float32)
        score = tl.sigmoid(tl.sum(states * weights, axis=1, keep_dims=True))
        d_logit = tl.sum(grad * values, axis=1, keep_dims=True) * score * (1 - score)
        tl.store(d_expert_output + place, grad * score, is_present)
        tl.store(d_hidden + place, d_logit * weights, is_present)
        d_weights += d_logit * states
    part = parts + tl.program_id(0).to(tl.int64) * width + channel
    tl.store(part, tl.sum(d_weights, axis=0, keep_dims=True), channel < width)
