"""GDN's output norm with its SiLU gate. flash-linear-attention's would first copy the gate, and save the copy."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # the elements that a program holds at a time
_TILES = 8  # the tiles that one program of the backward pass takes in turn


def gated_rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    """Computes `reference.rms_norm` of [seq, batch, heads, dim]. It copies no input whose tokens are contiguous."""
    return _GatedNorm.apply(_with_contiguous_tokens(x), weight, eps, _with_contiguous_tokens(gate))


def _with_contiguous_tokens(x: Tensor) -> Tensor:
    return x if x[:1, :1].is_contiguous() else x.contiguous()


class _Sizes(NamedTuple):
    """The kernels' last arguments."""

    seq: int
    batch: int
    x_seq_stride: int
    x_batch_stride: int
    gate_seq_stride: int
    gate_batch_stride: int
    heads: int
    dim: int
    block: int  # the power of two that holds `dim`
    rows: int  # of a tile. A row is one head of one token.


def _sizes(x: Tensor, gate: Tensor) -> _Sizes:
    seq, batch, heads, dim = x.shape
    block = triton.next_power_of_2(dim)
    rows = max(1, _TILE // block)
    return _Sizes(seq, batch, x.stride(0), x.stride(1), gate.stride(0), gate.stride(1), heads, dim, block, rows)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        sizes = _sizes(x, gate)
        programs = triton.cdiv(x.shape[:3].numel(), sizes.rows)
        _gated_norm_forward[programs,](x, gate, weight, output, eps, *sizes)
        ctx.save_for_backward(x, weight, gate)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
        x, weight, gate = ctx.saved_tensors
        seq, batch, heads, dim = x.shape
        d_x = x.new_empty(batch, seq, heads, dim)  # as the delta rule's kernels want it
        d_gate = gate.new_empty(gate.shape)
        sizes = _sizes(x, gate)
        programs = triton.cdiv(seq * batch * heads, _TILES * sizes.rows)
        parts = x.new_empty(programs, dim, dtype=torch.float32)
        _gated_norm_backward[programs,](x, gate, weight, grad.contiguous(), d_x, d_gate, parts, ctx.eps, *sizes, _TILES)
        return d_x.transpose(0, 1), parts.sum(0), None, d_gate


@triton.jit(do_not_specialize=["seq", "batch"])
def _gated_norm_forward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    seq: tl.tensor,
    batch: tl.tensor,
    x_seq_stride: tl.tensor,
    x_batch_stride: tl.tensor,
    gate_seq_stride: tl.tensor,
    gate_batch_stride: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    row = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    channel = tl.arange(0, block)[None, :]
    token = (row // heads // batch).to(tl.int64)
    sample = (row // heads % batch).to(tl.int64)
    column = row % heads * dim + channel
    is_present = (token < seq) & (channel < dim)

    values = tl.load(x + token * x_seq_stride + sample * x_batch_stride + column, is_present, other=0).to(tl.float32)
    gates = tl.load(gate + token * gate_seq_stride + sample * gate_batch_stride + column, is_present, other=0)
    gates = gates.to(tl.float32)
    scales = tl.load(weight + channel, channel < dim, other=0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / dim + eps)
    tl.store(output + row.to(tl.int64) * dim + channel, normed * scales * gates * tl.sigmoid(gates), is_present)


@triton.jit(do_not_specialize=["seq", "batch"])
def _gated_norm_backward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    d_output: tl.tensor,
    d_x: tl.tensor,
    d_gate: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    seq: tl.tensor,
    batch: tl.tensor,
    x_seq_stride: tl.tensor,
    x_batch_stride: tl.tensor,
    gate_seq_stride: tl.tensor,
    gate_batch_stride: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    rows: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    channel = tl.arange(0, block)[None, :]
    scales = tl.load(weight + channel, channel < dim, other=0).to(tl.float32)
    d_scales = tl.zeros((rows, block), tl.float32)
    for tile in range(tiles):
        row = (tl.program_id(0) * tiles + tile) * rows + tl.arange(0, rows)[:, None]
        token = (row // heads // batch).to(tl.int64)
        sample = (row // heads % batch).to(tl.int64)
        column = row % heads * dim + channel
        is_present = (token < seq) & (channel < dim)
        place = row.to(tl.int64) * dim + channel

        values = tl.load(x + token * x_seq_stride + sample * x_batch_stride + column, is_present, other=0)
        values = values.to(tl.float32)
        gates = tl.load(gate + token * gate_seq_stride + sample * gate_batch_stride + column, is_present, other=0)
        gates = gates.to(tl.float32)
        grad = tl.load(d_output + place, is_present, other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / dim + eps)
        normed = values * inverse_rms
        sigmoid = tl.sigmoid(gates)
        silu = gates * sigmoid

        d_scales += grad * silu * normed
        tl.store(d_gate + place, grad * normed * scales * (sigmoid + silu * (1 - sigmoid)), is_present)
        d_normed = grad * silu * scales
        along_normed = tl.sum(d_normed * normed, axis=1, keep_dims=True) / dim
        d_values = (d_normed - normed * along_normed) * inverse_rms
        tl.store(d_x + (sample * seq + token) * (heads * dim) + column, d_values, is_present)
    tl.store(parts + tl.program_id(0) * dim + channel, tl.sum(d_scales, axis=0, keep_dims=True), channel < dim)
