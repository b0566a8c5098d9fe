"""The frozen tensors that a checkpoint leaves in its source, which must then never change.

An origin's fingerprints sample only the first bytes of each tensor. So such a checkpoint holds a CRC of every block of
them, and each block is checked as it is read. The source may move, and be sharded anew.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mcore_qwen35.architecture.language_model import read_architecture
from mcore_qwen35.architecture.trainable import VISION_PREFIX
from mcore_qwen35.errors import UserError
from mcore_qwen35.hf.adapter import adapter_tensors
from mcore_qwen35.hf.boxes import Box
from mcore_qwen35.hf.folder import HuggingFaceWeights, Renamed, tower_prefix
from mcore_qwen35.hf.tensor_files import StoredTensor, list_tensors
from mcore_qwen35.sources.checkpoints import Origin

CHECKSUMS = "source.json"
_BLOCK = 2**20
_ADAPTER = "adapter/"  # before the names of its tensors
Checksums = dict[str, str]  # by tensor: eight hexadecimal digits for each block


def _crcs(raw: Tensor) -> str:
    return "".join(f"{zlib.crc32(block.numpy().data):08x}" for block in raw.split(_BLOCK))


def _whole_crcs(tensor: StoredTensor) -> str:
    starts = range(0, tensor.num_bytes, _BLOCK)
    return "".join(_crcs(tensor.read_bytes(start, min(_BLOCK, tensor.num_bytes - start))) for start in starts)


def _adapter_tensors(origin: Origin) -> dict[str, StoredTensor]:
    return {_ADAPTER + name: held for name, held in (adapter_tensors(origin.adapter) if origin.adapter else {}).items()}


def share_of_checksums(origin: Origin, rank: int, ranks: int) -> Checksums:
    """Between them the ranks read the source once, the largest tensors first."""
    assert origin.folder
    tensors = list_tensors(origin.folder) | _adapter_tensors(origin)
    names = sorted(tensors, key=lambda name: (-tensors[name].num_bytes, name))
    return {name: _whole_crcs(tensors[name]) for name in names[rank::ranks]}


def _changed(origin: Origin, problem: str) -> UserError:
    return UserError(
        f"The checkpoint was saved with train.save_frozen: false, so its frozen tensors are those in {origin.folder}, "
        f"{problem}. Put that model back. If it has moved, name it as model.path to resume, or with --source to export."
    )


@dataclass(frozen=True)
class _Checked(StoredTensor):
    name: str
    crcs: str
    origin: Origin = field(compare=False)

    def read_bytes(self, start: int, count: int) -> Tensor:
        first = start // _BLOCK
        end = min(self.num_bytes, -(-(start + count) // _BLOCK) * _BLOCK)
        raw = super().read_bytes(first * _BLOCK, end - first * _BLOCK)
        if not self.crcs.startswith(_crcs(raw), 8 * first):
            raise _changed(self.origin, f"whose tensor {self.name} has changed")
        return raw[start - first * _BLOCK :][:count]


class ReferredTensors:
    """Reads them by their checkpoint keys. `head` says whether any of them is the MTP head's."""

    def __init__(self, origin: Origin, config: dict[str, Any], checksums: Mapping[str, str], head: bool) -> None:
        assert origin.folder
        if not any(origin.folder.glob("*.safetensors")) or (origin.adapter and not origin.adapter.is_dir()):
            raise _changed(
                origin, f"and {f'that or its adapter, {origin.adapter},' if origin.adapter else 'it'} is gone"
            )
        stored, adapter = list_tensors(origin.folder), _adapter_tensors(origin)
        differing = [*checksums.keys() ^ (stored | adapter).keys()]
        if differing := differing or [name for name, held in adapter.items() if _whole_crcs(held) != checksums[name]]:
            raise _changed(origin, f"whose tensor {min(differing)} has changed")
        stored = {
            name: _Checked(**vars(held), name=name, crcs=checksums[name], origin=origin)
            for name, held in stored.items()
        }
        model = read_architecture(config, "the checkpoint")
        self._model = found = HuggingFaceWeights(origin.folder, config, model, head, origin.adapter, stored)
        found.weights = found.adapter.merged(left_out=origin.continued) if found.adapter else found.weights
        prefix = tower_prefix(found.weights)
        tower = {VISION_PREFIX + name.removeprefix(prefix): held for name, held in found.weights.items()}
        self._tower = Renamed(tower, origin.folder)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        (self._tower if key.startswith(VISION_PREFIX) else self._model).read_into(key, box, out)
