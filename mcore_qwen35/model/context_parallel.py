"""Context parallelism. A rank holds a contiguous run of the tokens, with all heads.

For attention, an all-to-all gives it the whole sequence of some heads instead, as in DeepSpeed-Ulysses. So documents
need no alignment. GDN does the same on torch's kernels. On flash-linear-attention's it keeps its own tokens, and is
passed only the state, and the few tokens before its run that the convolution reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor


def to_whole_sequence(parts: Sequence[Tensor], group: dist.ProcessGroup) -> Tensor:
    """Turns parts of [seq / CP, batch, width] into [seq, batch, sum of widths / CP], this rank's share of each."""
    by_rank = torch.cat([part.unflatten(-1, (group.size(), -1)).movedim(2, 0) for part in parts], dim=-1)
    return all_to_all(group, by_rank.flatten(0, 1))


def to_all_heads(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns [seq, batch, width / CP] into [seq / CP, batch, width]."""
    if group.size() == 1:
        return x
    by_rank = all_to_all(group, x).unflatten(0, (group.size(), -1))
    return by_rank.movedim(0, 2).flatten(2)


def share_of_heads(parameter: Tensor, sections: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Returns this rank's rows of each section. Data-parallel reduction, which spans CP, adds the ranks' gradients."""
    if group.size() == 1:
        return parameter
    shares = [section.chunk(group.size())[group.rank()] for section in parameter.split(list(sections))]
    return torch.cat(shares)


def with_earlier_tokens(x: Tensor, count: int, group: dist.ProcessGroup) -> Tensor:
    """Returns this rank's [seq, ...] run after the `count` tokens that precede it, or as many as there are."""
    return _WithEarlierTokens.apply(x, count, group)


class _WithEarlierTokens(torch.autograd.Function):
    """Autograd would make a whole tensor of zeros for the gradient of the few tokens that are sent."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, group: dist.ProcessGroup) -> Tensor:
        tail = x[max(0, len(x) - count) :].contiguous()
        tails = tail.new_empty(group.size() * len(tail), *tail.shape[1:])
        dist.all_gather_into_tensor(tails, tail, group)
        end = group.rank() * len(tail)
        ctx.earlier = slice(max(0, end - count), end)
        ctx.tail_length = len(tail)
        ctx.group = group
        return torch.cat([tails[ctx.earlier], x])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        d_earlier, d_x = grad.tensor_split([ctx.earlier.stop - ctx.earlier.start])
        d_tail = grad.new_empty(ctx.tail_length, *grad.shape[1:])
        d_tails = grad.new_zeros(ctx.group.size() * ctx.tail_length, *grad.shape[1:])
        d_tails[ctx.earlier] = d_earlier
        dist.reduce_scatter_tensor(d_tail, d_tails, group=ctx.group)
        d_x[len(d_x) - ctx.tail_length :].add_(d_tail)
        return d_x, None, None
