"""Puts LoRA adapters on a model chunk's linear layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import nn

from mcore_qwen35.model.architecture.trainable import A, B, LoraSection
from mcore_qwen35.model.lora import Adapter, DenseAdapter, ExpertsAdapter
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.lora.table import Adapted
from mcore_qwen35.weights.shards import Shard, ShardedParameter

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

# TP splits these layers' weights by column, and the others' by row.
_ROW_PARALLEL = ("linear_proj", "out_proj", "linear_fc2")


def attach_adapters(
    chunk: "ModelChunk", parameters: Sequence[ShardedParameter], adapted: Mapping[str, Adapted], lora: LoraSection
) -> list[ShardedParameter]:
    """Adds the adapters, and returns their parameters. Call it once for a chunk, before DDP wraps the chunk.

    Args:
        chunk: The chunk, as it was built.
        parameters: Its own parameters, from `sharded_parameters`.
        adapted: The layers that get an adapter, from `adapted_layers`.
        lora: The adapters' settings.
    """
    by_parameter = {sharded.parameter: sharded for sharded in parameters}
    added = []
    for module in list(chunk.modules()):
        own = [by_parameter[parameter] for parameter in module.parameters(recurse=False)]
        weights = [sharded for sharded in own if sharded.shards[0].key in adapted]
        if weights:
            layer = adapted[weights[0].shards[0].key]
            added += _adapt(chunk, module, weights, layer, lora)
    return added


def _adapt(
    chunk: "ModelChunk", linear: nn.Module, weights: list[ShardedParameter], layer: Adapted, lora: LoraSection
) -> list[ShardedParameter]:
    """B's rows are spread over ranks as the weight's rows are, and A's columns as its columns."""
    shards = [shard for weight in weights for shard in weight.shards]
    row_axis = 1 if layer.is_experts else 0
    column_axis = row_axis + 1

    a_key = layer.layer + A
    a_rows = layer.shapes[a_key][row_axis]
    # Shards that differ only in their rows share a box of A. That leaves one box, or one for each local expert.
    a_boxes = dict.fromkeys(shard.box.along(row_axis, 0, a_rows) for shard in shards)
    a_shards = _consecutive_shards(layer, [(a_key, box) for box in a_boxes])
    b_boxes = [(shard.key + B, shard.box.along(column_axis, 0, layer.rank)) for shard in shards]
    b_shards = _consecutive_shards(layer, b_boxes)

    a_shape = a_shards[0].box.shape[row_axis:]
    b_rows = sum(shard.box.shape[row_axis] for shard in b_shards)
    splits_rows = not layer.layer.endswith(_ROW_PARALLEL)
    adapter: Adapter
    if layer.is_experts:
        group = chunk.pg_collection.expt_tp
        local_experts = len(a_shards)
        adapter = ExpertsAdapter(
            chunk.config,
            lora,
            group,
            splits_rows,
            (local_experts, *a_shape),
            (local_experts, b_rows // local_experts, layer.rank),
            allreduce=vars(weights[0].parameter)["allreduce"],
        )
    else:
        group = chunk.pg_collection.tp
        adapter = DenseAdapter(
            chunk.config,
            lora,
            group,
            splits_rows,
            a_shape,
            (b_rows, layer.rank),
            projection_of_row=_projection_of_local_rows(layer, shards),
        )
    chunk.adapters.append(adapter)
    adapter.attach(linear)

    factors = []
    for factor, factor_shards in ((adapter.A, a_shards), (adapter.B, b_shards)):
        is_copy = factor is adapter.whole_factor and group.rank() > 0  # Every TP rank holds all of one factor.
        is_original = weights[0].is_original and not is_copy
        is_first_replica = weights[0].is_first_replica and not is_copy
        factors.append(ShardedParameter(factor, factor_shards, is_original, is_first_replica))
    return factors


def _consecutive_shards(layer: Adapted, boxes: Sequence[tuple[str, Box]]) -> tuple[Shard, ...]:
    """Returns the shards of a factor that holds these boxes, each with its key, one after another."""
    shapes = layer.shapes
    shards = []
    start = 0
    for key, box in boxes:
        shards.append(Shard(key, shapes[key], box, start))
        start += box.size
    return tuple(shards)


def _projection_of_local_rows(layer: Adapted, shards: Sequence[Shard]) -> list[int]:
    by_key = {entry.key: layer.projection_of_rows(entry) for entry in layer.entries}
    local = []
    for shard in shards:
        local += by_key[shard.key][shard.box.offset[0] : shard.box.end[0]]
    return local
