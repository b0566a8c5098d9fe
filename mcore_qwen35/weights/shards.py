"""Which boxes of which global tensors a rank's parameters hold, as Megatron's sharded state dicts tell it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from torch import Tensor, nn

from mcore_qwen35.compat.fp8_weights import is_quantised, set_quantised
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT
from mcore_qwen35.weights.hf.boxes import Box, Source


@dataclass(frozen=True)
class Shard:
    key: str
    global_shape: tuple[int, ...]
    box: Box
    start: int  # where the box's elements begin in the flattened parameter


@dataclass(frozen=True, eq=False)
class ShardedParameter:
    parameter: nn.Parameter
    shards: tuple[Shard, ...]
    is_original: bool  # of its copies on other stages and TP ranks
    is_first_replica: bool  # of those on other data-parallel ranks too

    def values(self) -> Tensor:
        """Returns the parameter, or a wider copy of one that is kept in FP8."""
        return self.parameter.dequantize() if is_quantised(self.parameter) else self.parameter

    def load(self, source: Source) -> None:
        parameter = self.parameter
        wide = (
            torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            if is_quantised(parameter)
            else None
        )
        for shard, box, view in self.views(parameter if wide is None else wide):
            source.read_into(shard.key, box, view)
        if (held := sum(shard.box.size for shard in self.shards)) < parameter.numel():
            parameter.detach().view(-1)[held:].zero_()
        if wide is not None:
            set_quantised(parameter, wide)

    def views(self, values: Tensor, start: int = 0) -> Iterator[tuple[Shard, Box, Tensor]]:
        """Cuts values that stand for the flattened parameter's elements from `start` on into global boxes."""
        flat = values.detach().view(-1)
        for shard in self.shards:
            first, last = max(start, shard.start), min(start + len(flat), shard.start + shard.box.size)
            position = first - start
            for box in shard.box.flat_range(first - shard.start, last - shard.start):
                yield shard, box, flat[position : position + box.size].view(box.shape)
                position += box.size


def sharded_parameters(chunk: Any) -> list[ShardedParameter]:
    entries = nested_values(chunk.sharded_state_dict())
    by_id = {id(entry.data): entry for entry in entries if isinstance(entry, ShardedTensor | ShardedTensorFactory)}
    return [
        ShardedParameter(
            parameter,
            tuple(_unpadded(shard, chunk.architecture.vocab_size) for shard in _shards(entry)),
            not any(entry.replica_id[:2]),
            is_main_replica(entry.replica_id),
        )
        for parameter in chunk.parameters()
        for entry in [by_id[id(parameter)]]
    ]


def _unpadded(shard: Shard, vocab_size: int) -> Shard:
    """The rows that pad the vocabulary are in no shard, and so in no checkpoint or export. They hold zeros."""
    if shard.key not in (EMBEDDING, OUTPUT):
        return shard
    first, rows = shard.box.offset[0], shard.box.shape[0]
    box = shard.box.along(0, first, min(rows, max(0, vocab_size - first)))
    return Shard(shard.key, (vocab_size, *shard.global_shape[1:]), box, shard.start)


def _shards(entry: ShardedTensor | ShardedTensorFactory) -> tuple[Shard, ...]:
    parts, starts = [entry], [0]
    if isinstance(entry, ShardedTensorFactory):
        probe = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
        parts = list(nested_values(entry.build_fn(entry.key, probe, entry.replica_id, None)))
        assert all(part.data.is_contiguous() for part in parts), entry.key
        starts = [part.data.storage_offset() for part in parts]
    return tuple(
        Shard(
            part.key,
            tuple(part.global_shape),
            Box(tuple(map(int, part.global_offset)), (1,) * part.prepend_axis_num + tuple(part.local_shape)),
            start,
        )
        for part, start in zip(parts, starts, strict=True)
    )
