"""Context parallelism by all-to-all, as in DeepSpeed-Ulysses.

A rank holds a contiguous run of the tokens, with all heads. For the token mixer, an all-to-all gives it the whole
sequence of some heads instead. GDN needs that, because its state runs through the whole sequence. Attention does the
same, so documents need no alignment, and both backends run the code that the tests cover.
"""

from collections.abc import Sequence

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
