"""Which boxes of which global tensors a rank's parameters hold, according to Megatron's sharded state dict."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from torch import Tensor, nn

from mcore_qwen35.compat.fp8_weights import is_quantised, set_quantised
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT
from mcore_qwen35.weights.hf.boxes import Box, Source

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


@dataclass(frozen=True)
class Shard:
    """One box of one global tensor, held in a parameter."""

    key: str
    global_shape: tuple[int, ...]
    box: Box
    start: int  # where the box's elements begin in the flattened parameter


@dataclass(frozen=True, eq=False)
class ShardedParameter:
    """A parameter and the shards that lie one after another in it. A fused one, such as GDN's in_proj, has several."""

    parameter: nn.Parameter
    shards: tuple[Shard, ...]
    is_original: bool  # It is the first of its copies across pipeline stages and TP ranks.
    is_first_replica: bool  # It is the first across data-parallel ranks too.

    def values(self) -> Tensor:
        """Returns the parameter, or a dequantised copy of one that is kept in FP8."""
        return self.parameter.dequantize() if is_quantised(self.parameter) else self.parameter

    def load(self, source: Source) -> None:
        """Fills the parameter from `source`. Rows that pad the vocabulary become zeros."""
        parameter = self.parameter
        unquantised = None
        if is_quantised(parameter):
            unquantised = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        destination = parameter if unquantised is None else unquantised
        for shard, box, view in self.views(destination):
            source.read_into(shard.key, box, view)
        loaded = sum(shard.box.size for shard in self.shards)
        if loaded < parameter.numel():
            parameter.detach().view(-1)[loaded:].zero_()
        if unquantised is not None:
            set_quantised(parameter, unquantised)

    def views(self, values: Tensor, start: int = 0) -> Iterator[tuple[Shard, Box, Tensor]]:
        """Cuts `values` into boxes of global tensors, and yields each box with its shard and its view of `values`.

        Args:
            values: The parameter, or a range of its flattened elements, as the distributed optimizer holds.
            start: Where that range begins in the flattened parameter.
        """
        flat = values.detach().view(-1)
        for shard in self.shards:
            first = max(start, shard.start)
            end = min(start + len(flat), shard.start + shard.box.size)
            position = first - start
            for box in shard.box.flat_range(first - shard.start, end - shard.start):
                yield shard, box, flat[position : position + box.size].view(box.shape)
                position += box.size


def sharded_parameters(chunk: "ModelChunk") -> list[ShardedParameter]:
    """Returns each of the chunk's parameters with its shards."""
    entries = nested_values(chunk.sharded_state_dict())
    by_id = {id(entry.data): entry for entry in entries if isinstance(entry, ShardedTensor | ShardedTensorFactory)}
    found = []
    for parameter in chunk.parameters():
        entry = by_id[id(parameter)]
        shards = tuple(_unpadded(shard, chunk.architecture.vocab_size) for shard in _shards(entry))
        is_original = not any(entry.replica_id[:2])  # Megatron's replica id is (PP, TP, DP).
        found.append(ShardedParameter(parameter, shards, is_original, is_main_replica(entry.replica_id)))
    return found


def _unpadded(shard: Shard, vocab_size: int) -> Shard:
    """The rows that pad the vocabulary are in no shard, and so in no checkpoint or export. They hold zeros."""
    if shard.key not in (EMBEDDING, OUTPUT):
        return shard
    first_row = shard.box.offset[0]
    real_rows = min(shard.box.shape[0], max(0, vocab_size - first_row))
    box = shard.box.along(0, first_row, real_rows)
    return Shard(shard.key, (vocab_size, *shard.global_shape[1:]), box, shard.start)


def _shards(entry: ShardedTensor | ShardedTensorFactory) -> list[Shard]:
    if not isinstance(entry, ShardedTensorFactory):
        return [_shard(entry, start=0)]
    # A factory splits a fused parameter into views. Splitting a meta tensor shows where each begins.
    probe = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
    parts = list(nested_values(entry.build_fn(entry.key, probe, entry.replica_id, None)))
    assert all(part.data.is_contiguous() for part in parts), entry.key
    return [_shard(part, part.data.storage_offset()) for part in parts]


def _shard(tensor: ShardedTensor, start: int) -> Shard:
    offset = tuple(int(index) for index in tensor.global_offset)
    shape = (1,) * tensor.prepend_axis_num + tuple(tensor.local_shape)
    return Shard(tensor.key, tuple(tensor.global_shape), Box(offset, shape), start)
