"""Describes an adapter's factors to Megatron's distributed checkpoints."""

from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from mcore_qwen35.weights.shards import ShardedParameter


def sharded_factor(factor: ShardedParameter, prefix: str) -> ShardedTensorFactory:
    """Returns the entry of a sharded state dict. Megatron's optimizer cuts its state for the factor in the same way."""
    copy_number = 0 if factor.is_original else 1
    replica_number = 0 if factor.is_first_replica else 1
    join = partial(_join, factor.parameter.shape)
    return ShardedTensorFactory(
        prefix + factor.shards[0].key, factor.parameter, partial(_split, factor), join, (0, copy_number, replica_number)
    )


def _split(factor: ShardedParameter, key: str, values: Tensor, replica_id: Any, flattened_range: Any) -> list[Any]:
    """`key` is the first shard's, behind whatever prefix the host or the optimizer has added."""
    assert flattened_range is None
    prefix = key.removesuffix(factor.shards[0].key)
    parts = []
    for shard, box, view in factor.views(values):
        fragments = []  # for each axis: which of how many equal parts the box is
        for axis, size in enumerate(box.shape):
            fragments.append((axis, box.offset[axis] // size, shard.global_shape[axis] // size))
        parts.append(ShardedTensor.from_rank_offsets(prefix + shard.key, view, *fragments, replica_id=replica_id))
    return parts


def _join(shape: torch.Size, parts: list[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts]).view(shape)
