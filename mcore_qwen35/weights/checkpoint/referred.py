"""Reads the run's first source again, by a checkpoint's keys.

With `train.save_frozen: false`, a checkpoint refers to that source for its frozen tensors. It holds a CRC of every
block of them, and each block is checked as it is read. The source may move, and be sharded anew.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX
from mcore_qwen35.weights.hf.adapter import adapter_tensors
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.checksums import BLOCK_BYTES, CRC_DIGITS, block_crcs, tensor_crcs
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights, Renamed, tower_prefix
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, list_tensors
from mcore_qwen35.weights.sources.checkpoints import Origin

CHECKSUMS = "source.json"
_ADAPTER = "adapter/"  # before the names of its tensors


class OriginTensors:
    """The weights as the run first loaded them, before any rounding."""

    def __init__(
        self, origin: Origin, config: dict[str, Any], head: bool, stored: dict[str, StoredTensor] | None = None
    ) -> None:
        """`head` says whether any of the MTP head's tensors will be read."""
        assert origin.folder
        model = read_architecture(config, "the checkpoint")
        self._model = HuggingFaceWeights(origin.folder, config, model, head, origin.adapter, stored)
        if self._model.adapter:
            self._model.weights = self._model.adapter.merged(left_out=origin.continued)
        weights = self._model.weights
        prefix = tower_prefix(weights)
        tower = {VISION_PREFIX + name.removeprefix(prefix): weight for name, weight in weights.items()}
        self._tower = Renamed(tower, origin.folder)

    def has(self, key: str) -> bool:
        return key in self._model.table or key in self._tower.weights

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        source = self._tower if key.startswith(VISION_PREFIX) else self._model
        source.read_into(key, box, out)


def _adapter_tensors(origin: Origin) -> dict[str, StoredTensor]:
    if not origin.adapter:
        return {}
    return {_ADAPTER + name: tensor for name, tensor in adapter_tensors(origin.adapter).items()}


def referable_tensors(origin: Origin) -> dict[str, StoredTensor]:
    """Returns the tensors of the source and its adapter. A checkpoint that refers to them keeps their checksums."""
    assert origin.folder
    return list_tensors(origin.folder) | _adapter_tensors(origin)


def _changed(origin: Origin, problem: str) -> UserError:
    return SettingError(
        "The checkpoint was saved with train.save_frozen: false, so its frozen tensors are those in {folder}, "
        "{problem}. Put that model back. If it has moved, name it as {model_path} to resume, or with --source to "
        "export.",
        folder=origin.folder,
        problem=problem,
    )


@dataclass(frozen=True)
class _Checked(StoredTensor):
    """A stored tensor that reads whole blocks, and compares their CRCs with the checkpoint's."""

    name: str
    crcs: str
    origin: Origin = field(compare=False)

    def read_bytes(self, start: int, count: int) -> Tensor:
        first_block = start // BLOCK_BYTES
        first_byte = first_block * BLOCK_BYTES
        end_block = (start + count + BLOCK_BYTES - 1) // BLOCK_BYTES
        end = min(self.num_bytes, end_block * BLOCK_BYTES)
        raw = super().read_bytes(first_byte, end - first_byte)
        if not self.crcs.startswith(block_crcs(raw), CRC_DIGITS * first_block):
            raise _changed(self.origin, f"whose tensor {self.name} has changed")
        skipped = start - first_byte
        return raw[skipped : skipped + count]


def referred_tensors(origin: Origin, config: dict[str, Any], checksums: Mapping[str, str], head: bool) -> OriginTensors:
    """Opens the source so that it refuses any byte that has changed.

    Args:
        origin: The run's first source.
        config: The model's config.json.
        checksums: The CRCs that the checkpoint keeps of each of `referable_tensors`.
        head: Whether any of the MTP head's tensors will be read.
    """
    assert origin.folder
    if not any(origin.folder.glob("*.safetensors")) or (origin.adapter and not origin.adapter.is_dir()):
        gone = f"that or its adapter, {origin.adapter}," if origin.adapter else "it"
        raise _changed(origin, f"and {gone} is gone")
    stored = list_tensors(origin.folder)
    adapter = _adapter_tensors(origin)
    names = stored.keys() | adapter.keys()
    differing = list(names.symmetric_difference(checksums))
    if not differing:
        differing = [name for name, tensor in adapter.items() if tensor_crcs(tensor) != checksums[name]]
    if differing:
        raise _changed(origin, f"whose tensor {min(differing)} has changed")
    checked: dict[str, StoredTensor] = {
        name: _Checked(**vars(tensor), name=name, crcs=checksums[name], origin=origin)
        for name, tensor in stored.items()
    }
    return OriginTensors(origin, config, head, checked)
