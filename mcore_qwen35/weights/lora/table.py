"""Which tensors have LoRA adapters, and the adapters' own checkpoint keys and shapes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import A, B, LoraSection, Trainable
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.table import Entry, Naming, weight_table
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
    """A linear layer with an adapter. Its A has the layer's key, and each of its entries has a B."""

    layer: str
    entries: tuple[Entry, ...]
    rank: int

    @functools.cached_property
    def projections(self) -> list[str]:
        """Returns the Hugging Face tensors that the layer holds, in the order of A's slices."""
        return list(dict.fromkeys(run.name for entry in self.entries for run in entry.runs))

    def projection_of_rows(self, entry: Entry) -> list[int]:
        return [index for run in entry.runs for index in [self.projections.index(run.name)] * run.length]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        *experts, _, columns = self.entries[0].shape
        factors = {entry.key + B: (*entry.shape[:-1], self.rank) for entry in self.entries}
        return {self.layer + A: (*experts, len(self.projections) * self.rank, columns), **factors}


def adapted_layers(
    config: dict[str, Any], model: Architecture, mtp: bool, trainable: Trainable, lora: LoraSection
) -> dict[str, Adapted]:
    """Returns the layers by each adapted tensor's key. Projections have transformers' names, whatever the files say."""
    prefix = "model.language_model." if "text_config" in config else "model."
    layers = frozenset(["mtp.layers.0.", *(f"{prefix}layers.{index}." for index in range(model.num_layers))])
    by_layer: dict[str, list[Entry]] = {}
    for key, entry in weight_table(model, Naming(prefix, layers, config["model_type"] == "qwen3_next"), mtp).items():
        layer, is_weight, _ = key.partition(".weight")
        target = "experts" if entry.experts else _TARGET_OF_LAYER.get(layer.rpartition(".")[2])
        if is_weight and trainable.mode_of(key) == "lora" and target in lora.targets:
            by_layer.setdefault(layer, []).append(entry)
    adapted = [Adapted(layer, tuple(entries), lora.rank) for layer, entries in by_layer.items()]
    return {entry.key: layer for layer in adapted for entry in layer.entries}


class Merged:
    """Weights with their adapters added in."""

    def __init__(self, tensors: Source, adapted: dict[str, Adapted], scale: float) -> None:
        self.tensors, self.adapted, self.scale = tensors, adapted, scale

    @classmethod
    def of(cls, tensors: Source, checkpoint: Checkpoint, model: Architecture) -> "Merged":
        config, lora = checkpoint.model_config(), checkpoint.lora
        return cls(tensors, adapted_layers(config, model, checkpoint.has_mtp, checkpoint.trainable, lora), lora.scale)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self.adapted:
            self.tensors.read_into(key, box, out)
            return
        layer = self.adapted[key]
        (entry,) = (entry for entry in layer.entries if entry.key == key)
        projections, rows, columns = (
            torch.tensor(layer.projection_of_rows(entry)),
            len(box.shape) - 2,
            len(box.shape) - 1,
        )
        for block in box.blocks():
            a = self.read(layer.layer + A, block.along(rows, 0, len(layer.projections) * layer.rank))
            b = self.read(key + B, block.along(columns, 0, layer.rank))
            reads = torch.nn.functional.one_hot(
                projections.narrow(0, block.offset[rows], block.shape[rows]), len(layer.projections)
            )
            spread = (b[..., None, :] * reads[:, :, None]).flatten(-2)
            out[block.inside(box)] = self.read(key, block).add_(spread @ a, alpha=self.scale)

    def read(self, key: str, box: Box) -> Tensor:
        """Returns the box as it is stored, in fp32."""
        values = torch.empty(box.shape)
        self.tensors.read_into(key, box, values)
        return values
