"""Corrects the embedding group of a Megatron that another trainer has started."""

from collections.abc import Sequence

import torch.distributed as dist
from megatron.core import parallel_state


def replace_embedding_group(pp_ranks: Sequence[int]) -> None:
    """Makes these ranks of each pipeline its embedding group. Every rank calls it, before it builds a model.

    Megatron sums the embedding's gradient over this group, which by default is the first rank and the last. With the
    MTP head between them, that leaves the head's copy out, and takes in an untied output projection.
    """
    own = dist.get_process_group_ranks(parallel_state.get_pipeline_model_parallel_group())
    # In any of Megatron's rank orders, all pipelines have the same stride.
    stride = own[1] - own[0]
    group_here, ranks_here = None, None
    for first in range(dist.get_world_size()):
        if first // stride % len(own) == 0:
            ranks = [first + stride * pp_rank for pp_rank in pp_ranks]
            group = parallel_state.create_group(ranks, group_desc="EMBEDDING_GROUP")
            if dist.get_rank() in ranks:
                group_here, ranks_here = group, ranks
    parallel_state._EMBEDDING_GROUP, parallel_state._EMBEDDING_GLOBAL_RANKS = group_here, ranks_here
