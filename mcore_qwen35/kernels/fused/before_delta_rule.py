"""From GDN's projection to the delta rule's inputs: the split, the convolution, SiLU, the L2 norms and the gates.

flash-linear-attention has these as separate kernels, which each need a contiguous copy of their input. Megatron's fused
version needs its release 0.21 and the causal-conv1d package, and repeats the keys for each value head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mcore_qwen35.kernels.gdn_heads import GdnHeads, RuleInputs

_ROWS = 32  # the tokens of a tile
_TILES = 4  # the tiles that one program of the backward pass takes in turn


class _Sizes(NamedTuple):
    """The kernels' constants. A block is the power of two that holds the size before it."""

    key_heads: int
    key_dim: int
    key_block: int
    value_heads: int
    value_dim: int
    value_block: int
    heads_block: int
    taps: int
    taps_block: int
    row_width: int  # of the projection's output
    rows: int

    @classmethod
    def of(cls, heads: GdnHeads, taps: int) -> "_Sizes":
        block = triton.next_power_of_2
        return cls(
            key_heads=heads.key_heads,
            key_dim=heads.key_dim,
            key_block=block(heads.key_dim),
            value_heads=heads.value_heads,
            value_dim=heads.value_dim,
            value_block=block(heads.value_dim),
            heads_block=block(heads.value_heads),
            taps=taps,
            taps_block=block(taps),
            row_width=sum(heads.sections),
            rows=max(_ROWS, block(2 * taps)),
        )

    @property
    def programs_across(self) -> int:
        """One for each head of the queries, the keys and the values, and one for the gates."""
        return 2 * self.key_heads + self.value_heads + 1


def gdn_inputs(
    projected: Tensor, weight: Tensor, a_log: Tensor, dt_bias: Tensor, heads: GdnHeads, positions: Tensor | None
) -> tuple[RuleInputs, Tensor]:
    """Computes `reference.gdn_inputs`. The rule's inputs are batch-first in memory, as its kernels want them."""
    q, k, v, log_decay, beta, gate = _GdnInputs.apply(projected, weight, a_log, dt_bias, heads, positions)
    return RuleInputs(q, k, v, log_decay, beta), gate


def _parts(projected: Tensor, heads: GdnHeads) -> tuple[Tensor, ...]:
    """Returns views of the convolution's input, the output's gate, and beta with alpha."""
    widths = heads.sections
    return projected.split([sum(widths[:3]), widths[3], sum(widths[4:])], dim=-1)


class _GdnInputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        heads: GdnHeads,
        positions: Tensor | None,
    ) -> tuple[Tensor, ...]:
        projected = projected.contiguous()
        weight = weight.contiguous()
        seq = len(projected) if positions is None else len(positions)
        lead = len(projected) - seq
        batch = projected.shape[1]
        sizes = _Sizes.of(heads, weight.shape[-1])

        q = projected.new_empty(batch, seq, heads.key_heads, heads.key_dim)
        k = torch.empty_like(q)
        v = projected.new_empty(batch, seq, heads.value_heads, heads.value_dim)
        log_decay = projected.new_empty(batch, seq, heads.value_heads, dtype=torch.float32)
        beta = projected.new_empty(batch, seq, heads.value_heads)
        outputs = (q, k, v, log_decay, beta)
        qkv, gate, beta_alpha = _parts(projected[lead:], heads)
        grid = (triton.cdiv(seq, sizes.rows), sizes.programs_across, batch)
        _gdn_inputs_forward[grid](qkv, beta_alpha, weight, a_log, dt_bias, positions, *outputs, seq, batch, *sizes)

        ctx.save_for_backward(projected, weight, a_log, dt_bias, positions)
        ctx.heads = heads
        return *(output.transpose(0, 1) for output in outputs), gate

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        projected, weight, a_log, dt_bias, positions = ctx.saved_tensors
        d_outputs = [gradient.transpose(0, 1).contiguous() for gradient in gradients[:-1]]
        d_gate = gradients[-1].contiguous()
        seq, batch, _ = d_gate.shape
        lead = len(projected) - seq
        sizes = _Sizes.of(ctx.heads, weight.shape[-1])

        # A token's gradient comes from the tokens after it too, so a tile's last rows belong to the next tile.
        own_rows = sizes.rows - (sizes.taps - 1)
        programs_down = triton.cdiv(lead + seq, _TILES * own_rows)
        parameter_sizes = [weight.numel(), len(a_log), len(dt_bias)]
        parts = projected.new_empty(programs_down * batch, sum(parameter_sizes), dtype=torch.float32)
        d_projected = torch.empty_like(projected)
        qkv, _, beta_alpha = _parts(projected[lead:], ctx.heads)
        inputs = (qkv, beta_alpha, weight, a_log, dt_bias, positions)
        _gdn_inputs_backward[programs_down, sizes.programs_across, batch](
            *inputs, *d_outputs, d_gate, d_projected[lead:], parts, lead, seq, batch, *sizes, _TILES, num_warps=16
        )
        d_weight, d_a_log, d_dt_bias = parts.sum(0).split(parameter_sizes)
        return d_projected, d_weight.view_as(weight), d_a_log, d_dt_bias, None, None


@triton.jit
def _positions_of(positions: tl.tensor | None, token: tl.tensor, seq: tl.tensor) -> tl.tensor:
    """Returns each token's position in its document, and -1 outside the sequence."""
    is_inside = (token >= 0) & (token < seq)
    position = token if positions is None else tl.load(positions + token, is_inside)
    return tl.where(is_inside, position, -1).to(tl.int32)


@triton.jit
def _convolve(
    x: tl.tensor, weight: tl.tensor, position: tl.tensor, in_head: tl.tensor, step: tl.tensor, taps: tl.constexpr
) -> tl.tensor:
    """`x` points to a [rows, block] tile, and `step` is the distance to the same channel of the next token."""
    convolved = tl.zeros(x.shape, tl.float32)
    for back in tl.static_range(taps):
        earlier = tl.load(x - back * step, (position >= back) & in_head, other=0).to(tl.float32)
        tap = tl.load(weight + (taps - 1 - back), in_head, other=0).to(tl.float32)
        convolved += earlier * tap
    return convolved


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _head_forward(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    position: tl.tensor,
    step: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    taps: tl.constexpr,
    normalises: tl.constexpr,
) -> None:
    """`x` and `output` point to the head's first channel of each of [rows, 1] tokens."""
    channel = tl.arange(0, block)[None, :]
    in_head = channel < dim
    convolved = _convolve(x + channel, weight + channel * taps, position, in_head, step, taps)
    activated = convolved * tl.sigmoid(convolved)
    if normalises:
        activated *= _inverse_length(activated)
    tl.store(output + channel, activated, (position >= 0) & in_head)


@triton.jit(do_not_specialize=["seq", "batch"])
def _gdn_inputs_forward(
    qkv: tl.tensor,
    beta_alpha: tl.tensor,
    weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    positions: tl.tensor | None,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    seq: tl.tensor,
    batch: tl.tensor,
    key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_heads: tl.constexpr,
    value_dim: tl.constexpr,
    value_block: tl.constexpr,
    heads_block: tl.constexpr,
    taps: tl.constexpr,
    taps_block: tl.constexpr,
    row_width: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * rows + tl.arange(0, rows)[:, None]).to(tl.int64)
    across = tl.program_id(1)
    position = _positions_of(positions, token, seq)
    step = batch.to(tl.int64) * row_width
    input_row = (token * batch + tl.program_id(2)) * row_width
    output_row = tl.program_id(2).to(tl.int64) * seq + token

    if across < 2 * key_heads:
        first = across * key_dim
        keys = q if across < key_heads else k
        key = keys + (output_row * key_heads + across % key_heads) * key_dim
        x = qkv + input_row + first
        _head_forward(x, weight + first * taps, key, position, step, key_dim, key_block, taps, True)
    elif across < 2 * key_heads + value_heads:
        value_head = across - 2 * key_heads
        first = 2 * key_heads * key_dim + value_head * value_dim
        value = v + (output_row * value_heads + value_head) * value_dim
        x = qkv + input_row + first
        _head_forward(x, weight + first * taps, value, position, step, value_dim, value_block, taps, False)
    else:
        head = tl.arange(0, heads_block)[None, :]
        is_head = head < value_heads
        is_present = (position >= 0) & is_head
        raw_beta = tl.load(beta_alpha + input_row + head, is_present, other=0).to(tl.float32)
        alpha = tl.load(beta_alpha + input_row + value_heads + head, is_present, other=0).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head, is_head, other=0).to(tl.float32))
        biased = alpha + tl.load(dt_bias + head, is_head, other=0).to(tl.float32)
        tl.store(log_decay + output_row * value_heads + head, -rate * _softplus(biased), is_present)
        tl.store(beta + output_row * value_heads + head, tl.sigmoid(raw_beta), is_present)


@triton.jit
def _head_backward(
    x: tl.tensor,
    weight: tl.tensor,
    d_output: tl.tensor,
    d_x: tl.tensor,
    position: tl.tensor,
    is_own: tl.tensor,
    step: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    taps: tl.constexpr,
    taps_block: tl.constexpr,
    rows: tl.constexpr,
    normalises: tl.constexpr,
) -> tl.tensor:
    """Writes the gradient of the tile's own rows, and returns their [taps, block] part of the weight's gradient."""
    channel = tl.arange(0, block)[None, :]
    in_head = channel < dim
    convolved = _convolve(x + channel, weight + channel * taps, position, in_head, step, taps)
    sigmoid = tl.sigmoid(convolved)
    activated = convolved * sigmoid
    d_activated = tl.load(d_output + channel, (position >= 0) & in_head, other=0).to(tl.float32)
    if normalises:
        inverse_length = _inverse_length(activated)
        normed = activated * inverse_length
        along_normed = tl.sum(d_activated * normed, axis=1, keep_dims=True)
        d_activated = (d_activated - normed * along_normed) * inverse_length
    d_convolved = d_activated * (sigmoid + activated * (1 - sigmoid))

    row = tl.broadcast_to(tl.arange(0, rows)[:, None], (rows, block))
    tap_number = tl.arange(0, taps_block)[:, None]
    d_input = tl.zeros((rows, block), tl.float32)
    d_weight = tl.zeros((taps_block, block), tl.float32)
    for back in tl.static_range(taps):
        reaches_back = position >= back
        tap = tl.load(weight + channel * taps + (taps - 1 - back), in_head, other=0).to(tl.float32)
        for_earlier = tl.where(reaches_back, d_convolved * tap, 0)
        d_input += tl.gather(for_earlier, tl.minimum(row + back, rows - 1), 0)
        earlier = tl.load(x + channel - back * step, is_own & reaches_back & in_head, other=0).to(tl.float32)
        d_tap = tl.sum(d_convolved * earlier, axis=0, keep_dims=True)
        d_weight += tl.where(tap_number == taps - 1 - back, d_tap, 0)
    tl.store(d_x + channel, d_input, is_own & in_head)
    return d_weight


@triton.jit
def _store_taps(
    part: tl.tensor,
    d_weight: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    taps: tl.constexpr,
    taps_block: tl.constexpr,
) -> None:
    channel = tl.arange(0, block)[None, :]
    tap_number = tl.arange(0, taps_block)[:, None]
    tl.store(part + channel * taps + tap_number, d_weight, (channel < dim) & (tap_number < taps))


@triton.jit(do_not_specialize=["lead", "seq", "batch"])
def _gdn_inputs_backward(
    qkv: tl.tensor,
    beta_alpha: tl.tensor,
    weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    positions: tl.tensor | None,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_log_decay: tl.tensor,
    d_beta: tl.tensor,
    d_gate: tl.tensor,
    d_projected: tl.tensor,
    parts: tl.tensor,
    lead: tl.tensor,
    seq: tl.tensor,
    batch: tl.tensor,
    key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_heads: tl.constexpr,
    value_dim: tl.constexpr,
    value_block: tl.constexpr,
    heads_block: tl.constexpr,
    taps: tl.constexpr,
    taps_block: tl.constexpr,
    row_width: tl.constexpr,
    rows: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Writes every column of the projection's gradient, from token `-lead` on."""
    own_rows: tl.constexpr = rows - (taps - 1)
    value_width: tl.constexpr = value_heads * value_dim
    qkv_width: tl.constexpr = 2 * key_heads * key_dim + value_width
    across = tl.program_id(1)
    step = batch.to(tl.int64) * row_width
    part = parts + (tl.program_id(0).to(tl.int64) * batch + tl.program_id(2)) * (qkv_width * taps + 2 * value_heads)
    row = tl.arange(0, rows)[:, None]
    head = tl.arange(0, heads_block)[None, :]
    is_head = head < value_heads
    value_head = across - 2 * key_heads
    first_of_key = across * key_dim
    first_of_value = 2 * key_heads * key_dim + value_head * value_dim

    d_key_taps = tl.zeros((taps_block, key_block), tl.float32)
    d_value_taps = tl.zeros((taps_block, value_block), tl.float32)
    d_a_log = tl.zeros((1, heads_block), tl.float32)
    d_dt_bias = tl.zeros((1, heads_block), tl.float32)
    for tile in range(tiles):
        token = ((tl.program_id(0) * tiles + tile) * own_rows - lead + row).to(tl.int64)
        position = _positions_of(positions, token, seq)
        is_own = (row < own_rows) & (token < seq)
        input_row = (token * batch + tl.program_id(2)) * row_width
        output_row = tl.program_id(2).to(tl.int64) * seq + token
        d_row = d_projected + input_row

        if across < 2 * key_heads:
            d_keys = d_q if across < key_heads else d_k
            d_key_taps += _head_backward(
                qkv + input_row + first_of_key,
                weight + first_of_key * taps,
                d_keys + (output_row * key_heads + across % key_heads) * key_dim,
                d_row + first_of_key,
                position,
                is_own,
                step,
                key_dim,
                key_block,
                taps,
                taps_block,
                rows,
                True,
            )
        elif value_head < value_heads:
            d_value_taps += _head_backward(
                qkv + input_row + first_of_value,
                weight + first_of_value * taps,
                d_v + (output_row * value_heads + value_head) * value_dim,
                d_row + first_of_value,
                position,
                is_own,
                step,
                value_dim,
                value_block,
                taps,
                taps_block,
                rows,
                False,
            )
            channel = tl.arange(0, value_block)[None, :]
            is_written = is_own & (channel < value_dim)
            gate_column = value_head * value_dim + channel
            gate_row = (token * batch + tl.program_id(2)) * value_width
            copied = tl.load(d_gate + gate_row + gate_column, is_written & (token >= 0), other=0)
            tl.store(d_row + qkv_width + gate_column, copied, is_written)
        else:
            is_present = is_own & (token >= 0) & is_head
            beta = tl.sigmoid(tl.load(beta_alpha + input_row + head, is_present, other=0).to(tl.float32))
            alpha = tl.load(beta_alpha + input_row + value_heads + head, is_present, other=0).to(tl.float32)
            rate = tl.exp(tl.load(a_log + head, is_head, other=0).to(tl.float32))
            biased = alpha + tl.load(dt_bias + head, is_head, other=0).to(tl.float32)
            d_sigmoid = tl.load(d_beta + output_row * value_heads + head, is_present, other=0).to(tl.float32)
            d_softplus = -rate * tl.load(d_log_decay + output_row * value_heads + head, is_present, other=0)
            d_alpha = d_softplus * tl.sigmoid(biased)
            d_beta_alpha = d_row + qkv_width + value_width + head
            tl.store(d_beta_alpha, d_sigmoid * beta * (1 - beta), is_own & is_head)
            tl.store(d_beta_alpha + value_heads, d_alpha, is_own & is_head)
            d_a_log += tl.sum(d_softplus * _softplus(biased), axis=0, keep_dims=True)
            d_dt_bias += tl.sum(d_alpha, axis=0, keep_dims=True)

    if across < 2 * key_heads:
        _store_taps(part + first_of_key * taps, d_key_taps, key_dim, key_block, taps, taps_block)
    elif value_head < value_heads:
        _store_taps(part + first_of_value * taps, d_value_taps, value_dim, value_block, taps, taps_block)
    else:
        tl.store(part + qkv_width * taps + head, d_a_log, is_head)
        tl.store(part + qkv_width * taps + value_heads + head, d_dt_bias, is_head)
