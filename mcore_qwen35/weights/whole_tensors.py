"""The vision tower's and the DFlash drafter's tensors, whose checkpoint keys are their own names under a prefix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from mcore_qwen35.config.dflash import Drafter, drafter_folder
from mcore_qwen35.config.trainable import DFLASH_PREFIX, VISION_PREFIX
from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.boxes import Box
from mcore_qwen35.weights.hugging_face import VISION_PREFIXES, require_tensors
from mcore_qwen35.weights.quantised import Weight, open_weights
from mcore_qwen35.weights.table import Entry, Run
from mcore_qwen35.weights.tensor_files import list_tensors

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Renamed:
    weights: Mapping[str, Weight]  # by checkpoint key

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        for block in box.blocks():
            out[block.inside(box)] = self.weights[key].read(block)


def tower_prefix(names: Collection[str]) -> str:
    """Of the tower's tensors among Hugging Face's `names`."""
    used = (prefix for prefix in VISION_PREFIXES if any(name.startswith(prefix) for name in names))
    return next(used, VISION_PREFIXES[0])


def stored_tower(folder: Path, weights: Mapping[str, Weight], shapes: Shapes) -> Renamed:
    prefix = tower_prefix(weights)
    found = {name: weight for name, weight in weights.items() if name.startswith(prefix)}
    require_tensors(folder, found, {prefix + name: shape for name, shape in shapes.items()})
    return Renamed({VISION_PREFIX + name: found[prefix + name] for name in shapes})


def stored_drafter(name: str, key: str, drafter: Drafter) -> Renamed:
    """From the folder or Hub id that `key` gives."""
    folder = drafter_folder(name, key, weights=True)
    if not any(folder.glob("*.safetensors")):
        raise UserError(f"{key}: {folder} holds no model.safetensors. No other kind of file is read as weights.")
    found = open_weights(list_tensors(folder), drafter.config.get("quantization_config") or {})
    require_tensors(folder, found, drafter.shapes)
    return Renamed({DFLASH_PREFIX + tensor: weight for tensor, weight in found.items()})


def whole_entries(shapes: Shapes, key_prefix: str, name_prefix: str) -> dict[str, Entry]:
    """As rows of the weight table."""
    return {
        key_prefix + name: Entry(key_prefix + name, (Run(name_prefix + name, 0, shape[0]),), shape[1:])
        for name, shape in shapes.items()
    }
