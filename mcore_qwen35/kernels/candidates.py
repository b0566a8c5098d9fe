"""The output projection at a few tokens of each row, with the vocabulary split over TP. The logits are never all held.

Throughout, `hidden` is [rows, hidden], `tokens` is [rows, k], `weight` is this rank's equal shard in `group` of the
projection's rows, and `padding` says how many of its last rows stand for no token. All ranks get the same result.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.cross_entropy import block_tokens, without_padding
from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.kernels.norm import upcast
from mcore_qwen35.kernels.sampling import candidates, gathered


@torch.no_grad()
def top_tokens(hidden: Tensor, weight: Tensor, k: int, group: dist.ProcessGroup, padding: int) -> tuple[Tensor, Tensor]:
    """Returns each row's k highest logits, and their tokens."""
    own_k = min(k, len(weight))
    tops = [without_padding(block @ weight.T, padding).topk(own_k) for block in hidden.split(block_tokens(weight))]
    logits = upcast(torch.cat([top.values for top in tops]))
    tokens = torch.cat([top.indices for top in tops])
    if group.size() == 1:
        return logits, tokens
    tokens = gathered(tokens + group.rank() * len(weight), group)
    logits, columns = gathered(logits, group).topk(k)
    return logits, tokens.gather(1, columns)


def token_logits(hidden: Tensor, weight: Tensor, tokens: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns the logits of `tokens`. The gradient of `hidden` is this rank's part of a sum, and `weight` gets none."""
    return _TokenLogits.apply(hidden, weight.detach(), tokens, group)


class _TokenLogits(torch.autograd.Function):
    """Autograd would keep the [rows, k, hidden] rows of the weight. The backward pass looks them up again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, group: dist.ProcessGroup) -> Tensor:
        shard_tokens = tokens - group.rank() * len(weight)
        in_shard = (shard_tokens >= 0) & (shard_tokens < len(weight))
        shard_tokens = shard_tokens.clamp(0, len(weight) - 1)
        ctx.save_for_backward(weight, shard_tokens, in_shard)
        size = _rows_at_once(weight, tokens)
        blocks = []
        for block, indices in zip(hidden.split(size), shard_tokens.split(size), strict=True):
            blocks.append(torch.bmm(weight[indices], block[:, :, None])[:, :, 0])
        logits = upcast(torch.cat(blocks)) * in_shard
        if group.size() > 1:
            dist.all_reduce(logits, group=group)
        return logits

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        weight, shard_tokens, in_shard = ctx.saved_tensors
        d_logits = (d_logits * in_shard).to(weight.dtype)
        size = _rows_at_once(weight, shard_tokens)
        blocks = []
        for block, indices in zip(d_logits.split(size), shard_tokens.split(size), strict=True):
            blocks.append(torch.bmm(block[:, None], weight[indices])[:, 0])
        return torch.cat(blocks), None, None, None


def _rows_at_once(weight: Tensor, tokens: Tensor) -> int:
    """Returns how many rows' lookups take the memory of one block of logits."""
    block_elements = block_tokens(weight) * len(weight)
    return max(1, block_elements // (tokens.shape[1] * weight.shape[1]))


@torch.no_grad()
def token_probabilities(
    hidden: Tensor, weight: Tensor, tokens: Tensor, distribution: Distribution, group: dist.ProcessGroup, padding: int
) -> Tensor:
    """Returns the probability that sampling with `distribution` draws each of `tokens`."""
    if distribution.temperature == 0:
        distribution = Distribution(top_k=1)
    # A block's rows are gathered whole. With no top-k, they are held several times in 8 bytes an element.
    divisor = 8 if distribution.top_k else 32
    size = max(1, block_tokens(weight) // (divisor * group.size()))
    probabilities = []
    for block, wanted in zip(hidden.split(size), tokens.split(size), strict=True):
        logits = gathered(without_padding(block @ weight.T, padding), group).float()
        p, columns = candidates(logits, distribution)
        p /= p.sum(-1, keepdim=True)
        if columns is not None:
            p = p.new_zeros(logits.shape).scatter_(1, columns, p)
        probabilities.append(p.gather(1, wanted))
    return torch.cat(probabilities)
