"""Which tensors have LoRA adapters, the adapters' own checkpoint keys and shapes, and merging them in."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import A, B, LoraSection, Trainable
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.table import FLAT_PREFIX, WRAPPED_PREFIX, Entry, Naming, RowRange, weight_table
from mcore_qwen35.weights.sources.checkpoints import Checkpoint

_TARGET_OF_LAYER = {
    "linear_qkv": "attention",
    "linear_proj": "attention",
    "in_proj": "gdn",
    "out_proj": "gdn",
    "linear_fc1": "mlp",
    "linear_fc2": "mlp",
    "eh_proj": "mlp",
}


@dataclass(frozen=True)
class Adapted:
    """A Megatron linear layer with an adapter.

    The layer may fuse several Hugging Face projections, such as q, k and v, and each has its own factors, as in PEFT.
    So A, which has the layer's key, stacks `rank` rows for each projection. Each entry has a B, and each row of a B
    multiplies only its own projection's slice of A.
    """

    layer: str  # its key, without ".weight"
    entries: tuple[Entry, ...]
    rank: int

    @property
    def is_experts(self) -> bool:
        return self.entries[0].experts > 0

    @functools.cached_property
    def projections(self) -> list[str]:
        """Returns the Hugging Face tensors that the layer holds, in the order of A's slices."""
        return list(dict.fromkeys(run.name for entry in self.entries for run in entry.runs))

    def projection_of_rows(self, entry: Entry) -> list[int]:
        """Returns, for each row of the entry, its projection's index in `projections`."""
        indices = []
        for run in entry.runs:
            indices += [self.projections.index(run.name)] * run.length
        return indices

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the global shapes of A and of each B, by checkpoint key."""
        *expert_axis, _, columns = self.entries[0].shape
        shapes = {self.layer + A: (*expert_axis, len(self.projections) * self.rank, columns)}
        for entry in self.entries:
            shapes[entry.key + B] = (*entry.shape[:-1], self.rank)
        return shapes


def rows_of_projection(entry: Entry, b: Tensor, projection: str) -> list[tuple[RowRange, Tensor]]:
    """Returns the entry's runs that belong to one projection, each with a view of its rows in the entry's B."""
    views = b.split([run.length for run in entry.runs], dim=-2)
    return [(run, view) for run, view in zip(entry.runs, views, strict=True) if run.name == projection]


def adapted_layers(
    config: dict[str, Any], model: Architecture, mtp: bool, trainable: Trainable, lora: LoraSection
) -> dict[str, Adapted]:
    """Returns the layers that have adapters, by the key of each adapted tensor.

    Projections have the names of transformers' modules, which PEFT goes by, whatever the model's files call them.

    Args:
        config: The model's config.json.
        model: Its architecture.
        mtp: Whether it has the MTP head.
        trainable: Which parts train with LoRA.
        lora: The adapters' rank and targets.
    """
    prefix = WRAPPED_PREFIX if "text_config" in config else FLAT_PREFIX
    decoder_layers = [f"{prefix}layers.{index}." for index in range(model.num_layers)]
    naming = Naming(
        prefix,
        fused_experts=frozenset([*decoder_layers, "mtp.layers.0."]),
        interleaved_gdn=config["model_type"] == "qwen3_next",
    )
    by_layer: dict[str, list[Entry]] = {}
    for key, entry in weight_table(model, naming, mtp).items():
        if ".weight" not in key:
            continue
        layer, _, _ = key.partition(".weight")
        _, _, module = layer.rpartition(".")
        target = "experts" if entry.experts else _TARGET_OF_LAYER.get(module)
        if trainable.mode_of(key) == "lora" and target in lora.targets:
            by_layer.setdefault(layer, []).append(entry)
    adapted = [Adapted(layer, tuple(entries), lora.rank) for layer, entries in by_layer.items()]
    return {entry.key: layer for layer in adapted for entry in layer.entries}


class Merged:
    """A source that reads W + scale * B @ A for each adapted weight, and every other tensor as it is."""

    def __init__(self, tensors: Source, adapted: dict[str, Adapted], scale: float) -> None:
        self.tensors = tensors
        self.adapted = adapted
        self.scale = scale

    @classmethod
    def of(cls, tensors: Source, checkpoint: Checkpoint, model: Architecture) -> "Merged":
        """Merges a checkpoint's adapters. `tensors` reads that checkpoint."""
        config = checkpoint.model_config()
        lora = checkpoint.lora
        adapted = adapted_layers(config, model, checkpoint.has_mtp, checkpoint.trainable, lora)
        return cls(tensors, adapted, lora.scale)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self.adapted:
            self.tensors.read_into(key, box, out)
            return
        layer = self.adapted[key]
        entry = next(entry for entry in layer.entries if entry.key == key)
        projection_of_row = torch.tensor(layer.projection_of_rows(entry))
        num_projections = len(layer.projections)
        row_axis = len(box.shape) - 2
        column_axis = row_axis + 1
        for block in box.blocks():
            a = self.read(layer.layer + A, block.along(row_axis, 0, num_projections * layer.rank))
            b = self.read(key + B, block.along(column_axis, 0, layer.rank))
            projections = projection_of_row.narrow(0, block.offset[row_axis], block.shape[row_axis])
            mask = torch.nn.functional.one_hot(projections, num_projections)
            # [rows, num_projections * rank]: a row is zero except against its own projection's slice of A.
            padded_b = (b[..., None, :] * mask[:, :, None]).flatten(-2)
            out[block.inside(box)] = self.read(key, block).add_(padded_b @ a, alpha=self.scale)

    def read(self, key: str, box: Box) -> Tensor:
        """Returns the box as it is stored, in fp32."""
        values = torch.empty(box.shape)
        self.tensors.read_into(key, box, values)
        return values
