"""Each token's log-probability at a temperature, and its distribution's entropy, without ever holding all the logits.

The caller's loss is unknown, so the backward pass computes each block of logits again. It keeps two numbers a token.
"""

from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.cross_entropy import accumulate_gemm, block_tokens, without_padding
from mcore_qwen35.kernels.main_grad import main_grad_of
from mcore_qwen35.kernels.norm import upcast

_HAS_TRITON = find_spec("triton") is not None


def log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperatures: Tensor,
    group: dist.ProcessGroup | None = None,
    padding: int = 0,
) -> Tensor:
    """Returns [2, tokens]: the labels' log-probabilities, and the entropies. Both are differentiable.

    Args:
        hidden: [tokens, hidden]. With a `group`, its gradient is this rank's part of a sum.
        weight: [vocabulary, hidden], or this rank's equal shard of those rows in `group`.
        labels: [tokens].
        temperatures: [tokens], in fp32. Each row's logits are divided by its own.
        group: The TP group.
        padding: How many of the last rows of `weight` stand for no token.
    """
    first_token = group.rank() * len(weight) if group else 0
    return _LogProbs.apply(hidden, weight, labels - first_token, temperatures, group, padding)


def _row_statistics(logits: Tensor, columns: Tensor, temperatures: Tensor) -> Tensor:
    """Returns [3, rows] of this rank's shard alone: the log-sum-exp, the entropy, and the label's logit or else 0."""
    if logits.is_cuda and _HAS_TRITON:
        from mcore_qwen35.kernels.triton_log_probs import row_statistics

        return row_statistics(logits, columns, temperatures)
    scaled = upcast(logits) / temperatures[:, None]
    index, in_shard = _label_index(columns, logits.shape[1])
    label_logits = (scaled.gather(1, index) * in_shard)[:, 0]
    entropies = torch.special.entr(scaled.softmax(-1)).sum(-1)
    return torch.stack([scaled.logsumexp(-1), entropies, label_logits])


def _over_shards(statistics: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns the `_row_statistics` of the whole vocabulary."""
    if group is None or group.size() == 1:
        return statistics
    by_rank = statistics.new_empty(group.size(), *statistics.shape)
    dist.all_gather_into_tensor(by_rank.flatten(0, 1), statistics, group)
    log_sums, entropies, label_logits = by_rank.unbind(1)
    shard_masses = log_sums.softmax(0)
    # The entropy of choosing a shard, plus the mean entropy inside the chosen one.
    entropy = (torch.special.entr(shard_masses) + shard_masses * entropies).sum(0)
    return torch.stack([log_sums.logsumexp(0), entropy, label_logits.sum(0)])


def _write_gradient(logits: Tensor, columns: Tensor, temperatures: Tensor, row_values: Tensor) -> None:
    """Replaces the logits with their gradient.

    `row_values` is [4, rows]: the log-sum-exp, the entropy, and the gradients of the log-probability and the entropy.
    """
    if logits.is_cuda and _HAS_TRITON:
        from mcore_qwen35.kernels.triton_log_probs import write_gradient

        write_gradient(logits, columns, temperatures, row_values.contiguous())
        return
    log_sum, entropy, d_log_prob, d_entropy = row_values[:, :, None]
    log_probabilities = upcast(logits) / temperatures[:, None] - log_sum
    gradient = -log_probabilities.exp() * (d_log_prob + d_entropy * (log_probabilities + entropy))
    index, in_shard = _label_index(columns, logits.shape[1])
    gradient.scatter_add_(1, index, d_log_prob * in_shard)
    logits.copy_(gradient / temperatures[:, None])


def _label_index(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns [rows, 1] of a valid column, and of whether that is really the label's."""
    in_shard = (columns >= 0) & (columns < width)
    return columns.clamp(0, width - 1)[:, None], in_shard[:, None]


def _blocks(hidden: Tensor, weight: Tensor) -> tuple[list[slice], Tensor]:
    """Returns the rows of each block, and the one buffer that their logits take turns in."""
    size = block_tokens(weight)
    blocks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    return blocks, hidden.new_empty(min(size, len(hidden)), len(weight))


def _logits(hidden: Tensor, weight: Tensor, buffer: Tensor, padding: int) -> Tensor:
    return without_padding(torch.mm(hidden, weight.T, out=buffer[: len(hidden)]), padding)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        columns: Tensor,
        temperatures: Tensor,
        group: dist.ProcessGroup | None,
        padding: int,
    ) -> Tensor:
        statistics = hidden.new_empty(3, len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
        blocks, buffer = _blocks(hidden, weight)
        for rows in blocks:
            logits = _logits(hidden[rows], weight, buffer, padding)
            statistics[:, rows] = _row_statistics(logits, columns[rows], temperatures[rows])
        log_sum, entropy, label_logit = _over_shards(statistics, group)
        ctx.padding = padding
        ctx.save_for_backward(hidden, weight, columns, temperatures, log_sum, entropy)
        return torch.stack([label_logit - log_sum, entropy])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, temperatures, log_sum, entropy = ctx.saved_tensors
        row_values = torch.stack([log_sum, entropy, *grad])
        d_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        main_grad = main_grad_of(weight)
        d_weight = None  # the gradient that autograd gets, if there is no `main_grad` to add to
        if ctx.needs_input_grad[1] and main_grad is None:
            d_weight = torch.zeros_like(weight, dtype=log_sum.dtype)
        weight_total = d_weight if main_grad is None else main_grad

        blocks, buffer = _blocks(hidden, weight)
        for rows in blocks:
            logits = _logits(hidden[rows], weight, buffer, ctx.padding)
            _write_gradient(logits, columns[rows], temperatures[rows], row_values[:, rows])
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows])
            if weight_total is not None:
                accumulate_gemm(weight_total, logits.T, hidden[rows], overwrite=False)
        if d_weight is not None:
            d_weight = d_weight.to(weight.dtype)
        return d_hidden, d_weight, None, None, None, None
