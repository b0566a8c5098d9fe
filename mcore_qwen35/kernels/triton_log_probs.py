"""The two passes of `log_probs.py` over a block of logits, with no copy of it. They need Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mcore_qwen35.kernels.triton_loss import Tiling

# It stands for minus infinity, which would make probability * logit NaN.
_IMPOSSIBLE = tl.constexpr(-1e30)


def row_statistics(logits: Tensor, label_columns: Tensor, temperatures: Tensor) -> Tensor:
    """Computes `log_probs._row_statistics`."""
    tiling = Tiling.of(logits, None)
    sizes = (tiling.tokens, tiling.vocabulary, tiling.rows, tiling.columns)
    statistics = logits.new_empty(3, tiling.tokens, dtype=torch.float32)
    _row_statistics[tiling.row_grid](logits, label_columns, temperatures, statistics, *sizes, num_warps=16)
    return statistics


def write_gradient(logits: Tensor, label_columns: Tensor, temperatures: Tensor, row_values: Tensor) -> None:
    """Computes `log_probs._write_gradient`."""
    tiling = Tiling.of(logits, None)
    sizes = (tiling.tokens, tiling.vocabulary, tiling.rows, tiling.columns)
    _write_log_prob_gradient[tiling.tile_grid](logits, label_columns, temperatures, row_values, *sizes, num_warps=16)


@triton.jit(do_not_specialize=["tokens"])
def _row_statistics(
    logits: tl.tensor,
    label_columns: tl.tensor,
    temperatures: tl.tensor,
    statistics: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    held = tl.minimum(row, tokens - 1)
    start = held.to(tl.int64) * vocabulary
    temperature = tl.load(temperatures + held)
    peak = tl.full([rows], _IMPOSSIBLE, tl.float32)
    total = tl.zeros([rows], tl.float32)  # of exp(logit - peak)
    moment = tl.zeros([rows], tl.float32)  # of exp(logit - peak) * (logit - peak)
    for first in range(0, vocabulary, columns):
        column = first + tl.arange(0, columns)[None, :]
        inside = column < vocabulary
        loaded = tl.load(logits + start[:, None] + column, inside, 0.0).to(tl.float32)
        scaled = tl.where(inside, loaded / temperature[:, None], _IMPOSSIBLE)
        higher = tl.maximum(peak, tl.max(scaled, 1))
        drop = peak - higher
        kept = tl.exp(drop)
        shifted = scaled - higher[:, None]
        mass = tl.exp(shifted)
        moment = kept * (moment + drop * total) + tl.sum(mass * shifted, 1)
        total = kept * total + tl.sum(mass, 1)
        peak = higher
    label = tl.load(label_columns + held)
    in_shard = (label >= 0) & (label < vocabulary)
    label_logit = tl.load(logits + start + label, in_shard, 0.0).to(tl.float32) / temperature
    tl.store(statistics + row, peak + tl.log(total), row < tokens)
    tl.store(statistics + tokens + row, tl.log(total) - moment / total, row < tokens)
    tl.store(statistics + 2 * tokens + row, label_logit, row < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _write_log_prob_gradient(
    logits: tl.tensor,
    label_columns: tl.tensor,
    temperatures: tl.tensor,
    row_values: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * rows + tl.arange(0, rows))[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    held = tl.minimum(row, tokens - 1)
    at = row.to(tl.int64) * vocabulary + column
    inside = (row < tokens) & (column < vocabulary)
    temperature = tl.load(temperatures + held)
    log_sum = tl.load(row_values + held)
    entropy = tl.load(row_values + tokens + held)
    d_log_prob = tl.load(row_values + 2 * tokens + held)
    d_entropy = tl.load(row_values + 3 * tokens + held)
    scaled = tl.load(logits + at, inside, 0.0).to(tl.float32) / temperature
    log_probability = tl.where(inside, scaled - log_sum, 0.0)
    of_label = tl.where(tl.load(label_columns + held) == column, d_log_prob, 0.0)
    of_every_token = tl.exp(log_probability) * (d_log_prob + d_entropy * (log_probability + entropy))
    tl.store(logits + at, (of_label - of_every_token) / temperature, inside)
