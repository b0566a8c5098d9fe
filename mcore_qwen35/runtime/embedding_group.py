"""Corrects the embedding group of a Megatron that another trainer has started."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core import parallel_state

from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime import versions

# The pipeline ranks that the models built so far rely on. Starting Megatron again makes a new pipeline group.
_CLAIMED: WeakKeyDictionary[dist.ProcessGroup, list[int]] = WeakKeyDictionary()


def _claim(pp_ranks: list[int]) -> bool:
    """Whether this is the first model to need the group. Megatron looks the group up anew at every step."""
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    if pipeline not in _CLAIMED:
        _CLAIMED[pipeline] = pp_ranks
        return True
    if _CLAIMED[pipeline] != pp_ranks:
        raise UserError(
            "Megatron has one embedding group for all the models of a process. This model needs pipeline ranks "
            f"{pp_ranks} in it, and an earlier one needs {_CLAIMED[pipeline]}. End each model's "
            "pipeline_model_parallel_layout with |mL or tmL, so that m and L share a stage."
        )
    return False


def keep_embedding_group() -> None:
    """Notes that a model relies on Megatron's own group: the first pipeline rank and the last."""
    _claim([0, parallel_state.get_pipeline_model_parallel_world_size() - 1])


def replace_embedding_group(pp_ranks: Sequence[int]) -> None:
    """Makes these ranks of each pipeline its embedding group. Every rank calls it, before it builds a model.

    Megatron sums the embedding's gradient over this group, which by default is the first rank and the last. With the
    MTP head between them, that leaves the head's copy out, and takes in an untied output projection.
    """
    # The last line writes globals that are private to Megatron.
    if versions.VERSION.release[:2] != (0, 19):
        raise UserError(
            f"This pipeline_model_parallel_layout needs megatron-core 0.19.x, and this is {versions.VERSION}. "
            "Install megatron-core==0.19.2, or keep the final decoder layer, m and L on one stage, as in ...tmL."
        )
    if not _claim(list(pp_ranks)):
        return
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
