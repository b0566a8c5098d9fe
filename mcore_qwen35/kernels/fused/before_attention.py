"""From attention's projection to its queries, keys and values: the split, the q and k norms, and RoPE.

Megatron's fused version refuses attention with an output gate.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # the elements of the queries that a program holds at a time
_TILES = 8  # the tiles that one program of the backward pass takes in turn


class _Sizes(NamedTuple):
    """The kernels' constants. A block is the power of two that holds the size before it."""

    kv_heads: int
    per_kv_head: int  # query heads
    heads_block: int
    dim: int
    block: int
    rotary_dim: int
    rows: int  # the tokens of a tile

    @classmethod
    def of(cls, projected: Tensor, angles: Tensor) -> "_Sizes":
        _, _, kv_heads, heads, dim = projected.shape
        per_kv_head = heads // 2 - 1
        heads_block = triton.next_power_of_2(per_kv_head)
        block = triton.next_power_of_2(dim)
        rows = max(1, _TILE // (heads_block * block))
        return cls(kv_heads, per_kv_head, heads_block, dim, block, angles.shape[-1], rows)


def attention_inputs(
    projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, angles: Tensor, amplitude: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Computes `reference.attention_inputs`. The gates are a view of `projected`, and the others are contiguous."""
    return _AttentionInputs.apply(projected, q_weight, k_weight, eps, angles, amplitude)


def _parts(projected: Tensor, sizes: _Sizes) -> tuple[Tensor, ...]:
    """Returns views of the queries, the gates, the keys and the values."""
    return projected.split([sizes.per_kv_head, sizes.per_kv_head, 1, 1], dim=3)


def _token_counts(projected: Tensor, angles: Tensor) -> tuple[int, int]:
    """Returns the number of tokens, and how many of them in a row have the same angles."""
    seq, batch = projected.shape[:2]
    return seq * batch, batch // angles.shape[1]


class _AttentionInputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, angles: Tensor, amplitude: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        projected = projected.contiguous()
        angles = angles.contiguous()
        sizes = _Sizes.of(projected, angles)
        seq, batch = projected.shape[:2]
        query = projected.new_empty(seq, batch, sizes.kv_heads * sizes.per_kv_head, sizes.dim)
        key = projected.new_empty(seq, batch, sizes.kv_heads, sizes.dim)
        value = torch.empty_like(key)
        raw_query, gate, raw_key, raw_value = _parts(projected, sizes)
        inputs = (raw_query, raw_key, raw_value, q_weight, k_weight, angles)
        _attention_inputs_forward[triton.cdiv(seq * batch, sizes.rows), sizes.kv_heads](
            *inputs, query, key, value, eps, amplitude, *_token_counts(projected, angles), *sizes, num_warps=8
        )
        ctx.save_for_backward(projected, q_weight, k_weight, angles)
        ctx.scalars = (eps, amplitude)
        return query, gate, key, value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        projected, q_weight, k_weight, angles = ctx.saved_tensors
        sizes = _Sizes.of(projected, angles)
        counts = _token_counts(projected, angles)
        programs_down = triton.cdiv(counts[0], _TILES * sizes.rows)
        d_projected = torch.empty_like(projected)
        parts = projected.new_empty(programs_down * sizes.kv_heads, 2, sizes.dim, dtype=torch.float32)
        raw_query, _, raw_key, _ = _parts(projected, sizes)
        inputs = (raw_query, raw_key, q_weight, k_weight, angles)
        d_outputs = [gradient.contiguous() for gradient in gradients]
        _attention_inputs_backward[programs_down, sizes.kv_heads](
            *inputs, *d_outputs, d_projected, parts, *ctx.scalars, *counts, *sizes, _TILES, num_warps=16
        )
        d_q_weight, d_k_weight = parts.sum(0).to(q_weight.dtype)
        return d_projected, d_q_weight, d_k_weight, None, None, None


@triton.jit
def _rotation(
    angles: tl.tensor, is_present: tl.tensor, channel: tl.tensor, amplitude: tl.tensor, rotary_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """RoPE gives `cos * x[channel] + sin * x[partner]`. This returns cos, sin with its sign, and the partner."""
    half: tl.constexpr = rotary_dim // 2
    is_rotated = channel < rotary_dim
    angle = tl.load(angles + channel, is_present & is_rotated, other=0).to(tl.float32)
    cos = tl.where(is_rotated, amplitude * tl.cos(angle), 1)
    sin = amplitude * tl.sin(angle)
    partner = tl.where(is_rotated, (channel + half) % rotary_dim, channel)
    return cos, tl.where(channel < half, -sin, sin), partner


@triton.jit
def _heads_forward(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    is_present: tl.tensor,
    channel: tl.tensor,
    partner: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    dim: tl.constexpr,
) -> None:
    """`x` and `output` point to the first channel of [tokens, heads, 1]."""
    values = tl.load(x + channel, is_present, other=0).to(tl.float32)
    scaled = values * (1 + tl.load(weight + channel, channel < dim, other=0).to(tl.float32))
    partners = tl.load(x + partner, is_present & (partner != channel), other=0).to(tl.float32)
    scaled_partners = partners * (1 + tl.load(weight + partner, channel < dim, other=0).to(tl.float32))
    inverse_rms = tl.rsqrt(tl.sum(values * values, axis=2, keep_dims=True) / dim + eps)
    tl.store(output + channel, (cos * scaled + sin * scaled_partners) * inverse_rms, is_present)


@triton.jit(do_not_specialize=["tokens", "tokens_per_angle"])
def _attention_inputs_forward(
    raw_query: tl.tensor,
    raw_key: tl.tensor,
    raw_value: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    angles: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    eps: tl.tensor,
    amplitude: tl.tensor,
    tokens: tl.tensor,
    tokens_per_angle: tl.tensor,
    kv_heads: tl.constexpr,
    per_kv_head: tl.constexpr,
    heads_block: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    rotary_dim: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * rows + tl.arange(0, rows)[:, None, None]).to(tl.int64)
    head = tl.arange(0, heads_block)[None, :, None]
    channel = tl.arange(0, block)[None, None, :]
    is_key = (token < tokens) & (channel < dim)
    is_query = is_key & (head < per_kv_head)
    group = token * kv_heads + tl.program_id(1)
    raw = group * (2 * per_kv_head + 2) * dim
    own_angles = angles + token // tokens_per_angle * rotary_dim
    cos, sin, partner = _rotation(own_angles, is_key, channel, amplitude, rotary_dim)

    queries = query + (group * per_kv_head + head) * dim
    _heads_forward(raw_query + raw + head * dim, q_weight, queries, is_query, channel, partner, cos, sin, eps, dim)
    _heads_forward(raw_key + raw, k_weight, key + group * dim, is_key, channel, partner, cos, sin, eps, dim)
    tl.store(value + group * dim + channel, tl.load(raw_value + raw + channel, is_key), is_key)


@triton.jit
def _heads_backward(
    x: tl.tensor,
    weight: tl.tensor,
    d_output: tl.tensor,
    d_x: tl.tensor,
    is_present: tl.tensor,
    channel: tl.tensor,
    partner: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    """Writes the input's gradient, and returns the weight's for each of [tokens, heads, block]."""
    grad = tl.load(d_output + channel, is_present, other=0).to(tl.float32)
    partners_grad = tl.load(d_output + partner, is_present & (partner != channel), other=0).to(tl.float32)
    d_scaled = cos * grad - sin * partners_grad
    values = tl.load(x + channel, is_present, other=0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, axis=2, keep_dims=True) / dim + eps)
    normed = values * inverse_rms
    d_normed = d_scaled * (1 + tl.load(weight + channel, channel < dim, other=0).to(tl.float32))
    along_normed = tl.sum(d_normed * normed, axis=2, keep_dims=True) / dim
    tl.store(d_x + channel, (d_normed - normed * along_normed) * inverse_rms, is_present)
    return d_scaled * normed


@triton.jit(do_not_specialize=["tokens", "tokens_per_angle"])
def _attention_inputs_backward(
    raw_query: tl.tensor,
    raw_key: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    angles: tl.tensor,
    d_query: tl.tensor,
    d_gate: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    d_projected: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    amplitude: tl.tensor,
    tokens: tl.tensor,
    tokens_per_angle: tl.tensor,
    kv_heads: tl.constexpr,
    per_kv_head: tl.constexpr,
    heads_block: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    rotary_dim: tl.constexpr,
    rows: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    head = tl.arange(0, heads_block)[None, :, None]
    channel = tl.arange(0, block)[None, None, :]
    d_q_weight = tl.zeros((rows, heads_block, block), tl.float32)
    d_k_weight = tl.zeros((rows, 1, block), tl.float32)
    for tile in range(tiles):
        token = ((tl.program_id(0) * tiles + tile) * rows + tl.arange(0, rows)[:, None, None]).to(tl.int64)
        is_key = (token < tokens) & (channel < dim)
        is_query = is_key & (head < per_kv_head)
        group = token * kv_heads + tl.program_id(1)
        raw = group * (2 * per_kv_head + 2) * dim
        own_angles = angles + token // tokens_per_angle * rotary_dim
        cos, sin, partner = _rotation(own_angles, is_key, channel, amplitude, rotary_dim)

        of_query = (group * per_kv_head + head) * dim
        queries = raw_query + raw + head * dim
        d_queries = d_projected + raw + head * dim
        d_q_weight += _heads_backward(
            queries, q_weight, d_query + of_query, d_queries, is_query, channel, partner, cos, sin, eps, dim
        )
        tl.store(d_queries + per_kv_head * dim + channel, tl.load(d_gate + of_query + channel, is_query), is_query)

        d_keys = d_projected + raw + 2 * per_kv_head * dim
        d_k_weight += _heads_backward(
            raw_key + raw, k_weight, d_key + group * dim, d_keys, is_key, channel, partner, cos, sin, eps, dim
        )
        tl.store(d_keys + dim + channel, tl.load(d_value + group * dim + channel, is_key), is_key)

    column = tl.arange(0, block)
    part = parts + (tl.program_id(0) * kv_heads + tl.program_id(1)).to(tl.int64) * (2 * dim) + column
    tl.store(part, tl.sum(tl.sum(d_q_weight, axis=0), axis=0), column < dim)
    tl.store(part + dim, tl.sum(tl.sum(d_k_weight, axis=0), axis=0), column < dim)
