"""The loss of a block of logits and its gradient, in two or three passes over them and with no copy. It needs Triton.

Liger's kernel takes one call, so it can't stop to share a row's totals between the ranks that split the vocabulary.
"""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

_TILE = 8192  # the logits that a program holds at a time


def losses_and_gradient(
    logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None, differentiates: bool
) -> Tensor:
    """Returns each row's loss. If it `differentiates`, each row of `logits` becomes that loss's gradient.

    logits: [tokens, vocabulary], or this rank's equal share of the columns in `group`. targets: [tokens] labels, or a
    teacher's logits.
    """
    sizes, grid = _tiling(logits, group)
    arguments, has_teacher = (logits, targets.contiguous()), targets.is_floating_point()
    totals = _totals(*arguments, group)
    if differentiates:
        _write_gradient[grid](*arguments, totals, *sizes, has_teacher, num_warps=16)
    return totals[0] - totals[1] + totals[2]


def distances_and_gradient(
    logits: Tensor, taught: Tensor, group: dist.ProcessGroup | None, differentiates: bool
) -> Tensor:
    """It is the function of that name in `total_variation`."""
    (tokens, _, *tile), grid = _tiling(logits, group)
    totals, sums = _totals(logits, taught, group), logits.new_empty(2, tokens, dtype=torch.float32)
    _row_distances[grid[:1]](logits, taught, totals, sums, tokens, *tile, num_warps=16)
    if group:
        dist.all_reduce(sums, group=group)
    if differentiates:
        _write_distance_gradient[grid](logits, taught, totals, sums, tokens, *tile, num_warps=16)
    return sums[0]


def _tiling(logits: Tensor, group: dist.ProcessGroup | None) -> tuple[tuple[int, ...], tuple[int, int]]:
    """Returns the kernels' arguments from `tokens` to `columns`, and the number of tiles on each axis."""
    tokens, vocabulary = logits.shape
    columns = min(_TILE, triton.next_power_of_2(vocabulary))
    rows, first_label = _TILE // columns, group.rank() * vocabulary if group else 0
    grid = triton.cdiv(tokens, rows), triton.cdiv(vocabulary, columns)
    return (tokens, first_label, vocabulary, rows, columns), grid


def _totals(logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns what `_row_totals` writes, over the whole vocabulary."""
    (sizes, grid), totals = _tiling(logits, group), logits.new_empty(3, len(logits), dtype=torch.float32)
    _row_totals[grid[:1]](logits, targets, totals, *sizes, targets.is_floating_point(), num_warps=16)
    if group:
        shares = totals.new_empty(group.size(), *totals.shape)
        dist.all_gather_into_tensor(shares.flatten(0, 1), totals, group)
        totals[:2] = shares[:, :2].logsumexp(0)
        totals[2] = (shares[:, 1].softmax(0) * shares[:, 2]).sum(0)
    return totals


@triton.jit(do_not_specialize=["tokens", "first_label"])
def _row_totals(
    logits: tl.tensor,
    targets: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    first_label: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    has_teacher: tl.constexpr,
) -> None:
    """Writes each row's log-sum-exp, that of its target's logits, and the target's mean of their difference.

    A label counts as a teacher whose logit is 0 for that token, and minus infinity for all others.
    """
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    start = tl.minimum(row, tokens - 1).to(tl.int64) * vocabulary
    peak, total = tl.full([rows], -float("inf"), tl.float32), tl.zeros([rows], tl.float32)
    target_peak, target_total, difference = peak, total, total
    for first in range(0, vocabulary, columns):
        column = first + tl.arange(0, columns)[None, :]
        at, inside = start[:, None] + column, column < vocabulary
        own = tl.load(logits + at, inside, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(own, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(own - higher[:, None]), 1)
        peak = higher
        if has_teacher:
            taught = tl.load(targets + at, inside, -float("inf")).to(tl.float32)
            higher = tl.maximum(target_peak, tl.max(taught, 1))
            kept, mass = tl.exp(target_peak - higher), tl.exp(taught - higher[:, None])
            target_total = target_total * kept + tl.sum(mass, 1)
            difference = difference * kept + tl.sum(tl.where(inside, mass * (taught - own), 0.0), 1)
            target_peak = higher
    if has_teacher:
        target_log_sum, difference = target_peak + tl.log(target_total), difference / target_total
    else:
        label = tl.load(targets + row, row < tokens, -1) - first_label
        is_mine = (label >= 0) & (label < vocabulary)
        target_log_sum = tl.where(is_mine, 0.0, -float("inf"))
        difference = -tl.load(logits + start + label, is_mine, 0.0).to(tl.float32)
    tl.store(totals + row, peak + tl.log(total), row < tokens)
    tl.store(totals + tokens + row, target_log_sum, row < tokens)
    tl.store(totals + 2 * tokens + row, difference, row < tokens)


@triton.jit(do_not_specialize=["tokens", "first_label"])
def _write_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    first_label: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    has_teacher: tl.constexpr,
) -> None:
    """Replaces the logits with their probabilities less the target's."""
    row = (tl.program_id(0) * rows + tl.arange(0, rows))[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    at, inside = row.to(tl.int64) * vocabulary + column, (row < tokens) & (column < vocabulary)
    own = tl.exp(tl.load(logits + at, inside, 0.0).to(tl.float32) - tl.load(totals + row, row < tokens, 0.0))
    if has_teacher:
        taught = tl.load(targets + at, inside, 0.0).to(tl.float32)
        wanted = tl.exp(taught - tl.load(totals + tokens + row, row < tokens, 0.0))
    else:
        wanted = (tl.load(targets + row, row < tokens, -1) - first_label == column).to(tl.float32)
    tl.store(logits + at, own - wanted, inside)


@triton.jit(do_not_specialize=["tokens"])
def _row_distances(
    logits: tl.tensor,
    taught: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Writes each row's distance, and the drafter's mass on the tokens that it underrates."""
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    held = tl.minimum(row, tokens - 1)[:, None]
    own_total, taught_total = tl.load(totals + held), tl.load(totals + tokens + held)
    distance, lacking = tl.zeros([rows], tl.float32), tl.zeros([rows], tl.float32)
    for first in range(0, vocabulary, columns):
        column = first + tl.arange(0, columns)[None, :]
        at, inside = held.to(tl.int64) * vocabulary + column, column < vocabulary
        own = tl.exp(tl.load(logits + at, inside, -float("inf")).to(tl.float32) - own_total)
        wanted = tl.exp(tl.load(taught + at, inside, -float("inf")).to(tl.float32) - taught_total)
        distance += tl.sum(tl.where(own >= wanted, 0.0, wanted - own), 1)  # so that a NaN comes through
        lacking += tl.sum(tl.where(own < wanted, own, 0.0), 1)
    tl.store(sums + row, distance, row < tokens)
    tl.store(sums + tokens + row, lacking, row < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _write_distance_gradient(
    logits: tl.tensor,
    taught: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * rows + tl.arange(0, rows))[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    at, inside = row.to(tl.int64) * vocabulary + column, (row < tokens) & (column < vocabulary)
    own = tl.exp(tl.load(logits + at, inside, 0.0).to(tl.float32) - tl.load(totals + row, row < tokens, 0.0))
    wanted = tl.load(taught + at, inside, 0.0).to(tl.float32) - tl.load(totals + tokens + row, row < tokens, 0.0)
    lacking = tl.load(sums + tokens + row, row < tokens, 0.0)
    tl.store(logits + at, own * (lacking - (own < tl.exp(wanted)).to(tl.float32)), inside)
