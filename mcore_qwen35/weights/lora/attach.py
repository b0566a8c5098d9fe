"""Puts LoRA adapters on a model chunk's linear layers."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import nn

from mcore_qwen35.model.architecture.trainable import A, B, LoraSection
from mcore_qwen35.model.lora import Adapter, DenseAdapter, ExpertsAdapter
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.lora.table import Adapted
from mcore_qwen35.weights.shards import Shard, ShardedParameter

_SPLIT_BY_COLUMN = ("linear_proj", "out_proj", "linear_fc2")


def attach_adapters(
    stage: Any, parameters: Sequence[ShardedParameter], adapted: Mapping[str, Adapted], lora: LoraSection
) -> list[ShardedParameter]:
    """Returns the adapters' parameters. Call it once for a model chunk, before DDP wraps that."""
    own, added = {held.parameter: held for held in parameters}, []
    for linear in list(stage.modules()):
        weights = [own[weight] for weight in linear.parameters(recurse=False) if own[weight].shards[0].key in adapted]
        if weights:
            added += _adapt(stage, linear, weights, adapted[weights[0].shards[0].key], lora)
    return added


def _adapt(
    stage: Any, linear: nn.Module, weights: list[ShardedParameter], layer: Adapted, lora: LoraSection
) -> list[ShardedParameter]:
    """B's rows are spread over ranks as the weight's rows are, and A's columns as its columns."""
    shards = [shard for held in weights for shard in held.shards]
    shapes, rank, is_experts = layer.shapes, layer.rank, bool(layer.entries[0].experts)
    rows, columns = (1, 2) if is_experts else (0, 1)
    a_boxes = [
        (layer.layer + A, box)
        for box in dict.fromkeys(shard.box.along(rows, 0, shapes[layer.layer + A][rows]) for shard in shards)
    ]
    b_boxes = [(shard.key + B, shard.box.along(columns, 0, rank)) for shard in shards]
    experts = (len(a_boxes),) if is_experts else ()
    a_shape = (*experts, *a_boxes[0][1].shape[rows:])
    b_shape = (*experts, sum(box.shape[rows] for _, box in b_boxes) // math.prod(experts), rank)

    group = stage.pg_collection.expt_tp if is_experts else stage.pg_collection.tp
    arguments = (stage.config, lora, group, not layer.layer.endswith(_SPLIT_BY_COLUMN), a_shape, b_shape)
    adapter: Adapter
    if is_experts:
        adapter = ExpertsAdapter(*arguments, allreduce=vars(weights[0].parameter)["allreduce"])
    else:
        of_rows = {entry.key: layer.projection_of_rows(entry) for entry in layer.entries}
        local = [index for shard in shards for index in of_rows[shard.key][shard.box.offset[0] :][: shard.box.shape[0]]]
        adapter = DenseAdapter(*arguments, projection_of_row=local)
    stage.adapters.append(adapter)
    adapter.attach(linear)

    def held(factor: nn.Parameter, boxes: list[tuple[str, Box]]) -> ShardedParameter:
        starts = accumulate((box.size for _, box in boxes[:-1]), initial=0)
        parts = tuple(Shard(key, shapes[key], box, start) for (key, box), start in zip(boxes, starts, strict=True))
        is_copy = factor is adapter.whole_factor and group.rank() > 0
        return ShardedParameter(
            factor, parts, weights[0].is_original and not is_copy, weights[0].is_first_replica and not is_copy
        )

    return [held(adapter.A, a_boxes), held(adapter.B, b_boxes)]
