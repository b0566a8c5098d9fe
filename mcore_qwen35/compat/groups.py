"""Makes process groups inside each pipeline, and corrects the embedding group of another trainer's Megatron."""

from collections.abc import Sequence
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core import parallel_state

from mcore_qwen35.compat import versions
from mcore_qwen35.errors import UserError

# The pipeline ranks that the models built so far rely on. Starting Megatron again makes a new pipeline group.
_CLAIMED: WeakKeyDictionary[dist.ProcessGroup, list[int]] = WeakKeyDictionary()


def pipeline_subgroup(pp_ranks: Sequence[int], name: str) -> dist.ProcessGroup | None:
    """Makes a group of these ranks of each pipeline, and returns this rank's, if it is in one. Every rank calls it."""
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    pipeline_ranks = dist.get_process_group_ranks(pipeline)
    # In any of Megatron's rank orders, all pipelines have the same stride.
    stride = pipeline_ranks[1] - pipeline_ranks[0]
    timeout = _timeout_of(pipeline)
    own_group = None
    for rank in range(dist.get_world_size()):
        starts_a_pipeline = (rank // stride) % len(pipeline_ranks) == 0
        if not starts_a_pipeline:
            continue
        members = [rank + stride * pp_rank for pp_rank in pp_ranks]
        group = parallel_state.create_group(members, timeout=timeout, group_desc=name)
        if dist.get_rank() in members:
            own_group = group
    return own_group


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Reads a group's timeout, for which torch has no public call. A new group would get torch's, not the job's."""
    backend = group._get_backend(group._device_types[0])
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", None)


def _claim(pp_ranks: list[int]) -> bool:
    """Returns whether this is the first model to need the group. Megatron looks the group up anew at every step."""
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
    # The last lines write globals that are private to Megatron.
    if versions.VERSION.release[:2] < (0, 19):
        raise UserError(
            f"This pipeline_model_parallel_layout needs megatron-core 0.19 or later, and this is {versions.VERSION}. "
            "Upgrade it, or keep the final decoder layer, m and L on one stage, as in ...tmL."
        )
    if not _claim(list(pp_ranks)):
        return
    group = pipeline_subgroup(pp_ranks, "EMBEDDING_GROUP")
    parallel_state._EMBEDDING_GROUP = group
    parallel_state._EMBEDDING_GLOBAL_RANKS = None if group is None else dist.get_process_group_ranks(group)
