"""The loss of a block of logits and its gradient, in two or three passes over them and with no copy. It needs Triton.

Liger's kernel takes one call, so it can't stop to share a row's totals between the ranks that split the vocabulary.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

_TILE = 8192  # the logits that a program holds at a time


class Tiling(NamedTuple):
    """How the kernels cut up this rank's [tokens, vocabulary] logits. A program holds [rows, columns] at a time."""

    tokens: int
    first_label: int  # the token that column 0 stands for
    vocabulary: int
    rows: int
    columns: int

    @classmethod
    def of(cls, logits: Tensor, group: dist.ProcessGroup | None) -> "Tiling":
        tokens, vocabulary = logits.shape
        first_label = group.rank() * vocabulary if group else 0
        columns = min(_TILE, triton.next_power_of_2(vocabulary))
        return cls(tokens, first_label, vocabulary, _TILE // columns, columns)

    @property
    def row_grid(self) -> tuple[int]:
        """Returns the grid of a kernel whose programs each loop over whole rows."""
        return (triton.cdiv(self.tokens, self.rows),)

    @property
    def tile_grid(self) -> tuple[int, int]:
        """Returns the grid of a kernel with a program for each tile."""
        return triton.cdiv(self.tokens, self.rows), triton.cdiv(self.vocabulary, self.columns)


def losses_and_gradient(
    logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None, needs_gradient: bool
) -> Tensor:
    """Returns each row's loss.

    Args:
        logits: [tokens, vocabulary], or this rank's equal shard of the columns in `group`.
        targets: [tokens] labels, or a teacher's logits.
        group: The TP group.
        needs_gradient: Whether to overwrite each row of `logits` with its loss's gradient.
    """
    tiling = Tiling.of(logits, group)
    targets = targets.contiguous()
    has_teacher = targets.is_floating_point()
    totals = _totals(logits, targets, group)
    if needs_gradient:
        _write_gradient[tiling.tile_grid](logits, targets, totals, *tiling, has_teacher, num_warps=16)
    log_sum, target_log_sum, mean_difference = totals
    return log_sum - target_log_sum + mean_difference


def distances_and_gradient(
    logits: Tensor, teacher_logits: Tensor, group: dist.ProcessGroup | None, needs_gradient: bool
) -> Tensor:
    """Computes `total_variation.distances_and_gradient`."""
    tiling = Tiling.of(logits, group)
    sizes = (tiling.tokens, tiling.vocabulary, tiling.rows, tiling.columns)
    totals = _totals(logits, teacher_logits, group)
    sums = logits.new_empty(2, tiling.tokens, dtype=torch.float32)
    _row_distances[tiling.row_grid](logits, teacher_logits, totals, sums, *sizes, num_warps=16)
    if group:
        dist.all_reduce(sums, group=group)
    if needs_gradient:
        _write_distance_gradient[tiling.tile_grid](logits, teacher_logits, totals, sums, *sizes, num_warps=16)
    return sums[0]


def _totals(logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns the [3, tokens] that `_row_totals` writes, over the whole vocabulary."""
    tiling = Tiling.of(logits, group)
    has_teacher = targets.is_floating_point()
    totals = logits.new_empty(3, tiling.tokens, dtype=torch.float32)
    _row_totals[tiling.row_grid](logits, targets, totals, *tiling, has_teacher, num_warps=16)
    if group:
        by_rank = totals.new_empty(group.size(), *totals.shape)
        dist.all_gather_into_tensor(by_rank.flatten(0, 1), totals, group)
        totals[:2] = by_rank[:, :2].logsumexp(0)
        target_mass = by_rank[:, 1].softmax(0)
        totals[2] = (target_mass * by_rank[:, 2]).sum(0)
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
    peak = tl.full([rows], -float("inf"), tl.float32)
    total = tl.zeros([rows], tl.float32)
    target_peak = peak
    target_total = total
    difference = total
    for first in range(0, vocabulary, columns):
        column = first + tl.arange(0, columns)[None, :]
        at = start[:, None] + column
        inside = column < vocabulary
        own = tl.load(logits + at, inside, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(own, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(own - higher[:, None]), 1)
        peak = higher
        if has_teacher:
            teacher = tl.load(targets + at, inside, -float("inf")).to(tl.float32)
            higher = tl.maximum(target_peak, tl.max(teacher, 1))
            kept = tl.exp(target_peak - higher)
            mass = tl.exp(teacher - higher[:, None])
            target_total = target_total * kept + tl.sum(mass, 1)
            difference = difference * kept + tl.sum(tl.where(inside, mass * (teacher - own), 0.0), 1)
            target_peak = higher
    if has_teacher:
        target_log_sum = target_peak + tl.log(target_total)
        difference = difference / target_total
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
    at = row.to(tl.int64) * vocabulary + column
    inside = (row < tokens) & (column < vocabulary)
    own = tl.exp(tl.load(logits + at, inside, 0.0).to(tl.float32) - tl.load(totals + row, row < tokens, 0.0))
    if has_teacher:
        teacher = tl.load(targets + at, inside, 0.0).to(tl.float32)
        target = tl.exp(teacher - tl.load(totals + tokens + row, row < tokens, 0.0))
    else:
        target = (tl.load(targets + row, row < tokens, -1) - first_label == column).to(tl.float32)
    tl.store(logits + at, own - target, inside)


@triton.jit(do_not_specialize=["tokens"])
def _row_distances(
    logits: tl.tensor,
    teacher: tl.tensor,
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
    own_total = tl.load(totals + held)
    teacher_total = tl.load(totals + tokens + held)
    distance = tl.zeros([rows], tl.float32)
    underrated_mass = tl.zeros([rows], tl.float32)
    for first in range(0, vocabulary, columns):
        column = first + tl.arange(0, columns)[None, :]
        at = held.to(tl.int64) * vocabulary + column
        inside = column < vocabulary
        own = tl.exp(tl.load(logits + at, inside, -float("inf")).to(tl.float32) - own_total)
        target = tl.exp(tl.load(teacher + at, inside, -float("inf")).to(tl.float32) - teacher_total)
        distance += tl.sum(tl.where(own >= target, 0.0, target - own), 1)  # so that a NaN comes through
        underrated_mass += tl.sum(tl.where(own < target, own, 0.0), 1)
    tl.store(sums + row, distance, row < tokens)
    tl.store(sums + tokens + row, underrated_mass, row < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _write_distance_gradient(
    logits: tl.tensor,
    teacher: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Replaces the logits with the gradient of each row's distance."""
    row = (tl.program_id(0) * rows + tl.arange(0, rows))[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    at = row.to(tl.int64) * vocabulary + column
    inside = (row < tokens) & (column < vocabulary)
    own = tl.exp(tl.load(logits + at, inside, 0.0).to(tl.float32) - tl.load(totals + row, row < tokens, 0.0))
    target = tl.load(teacher + at, inside, 0.0).to(tl.float32) - tl.load(totals + tokens + row, row < tokens, 0.0)
    underrated_mass = tl.load(sums + tokens + row, row < tokens, 0.0)
    tl.store(logits + at, own * (underrated_mass - (own < tl.exp(target)).to(tl.float32)), inside)
