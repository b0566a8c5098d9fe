"""Reads a checkpoint's tensors, which are in Megatron's `torch_dist` format, a box at a time.

Reading goes by a JSON index, so it needs no ranks, no Megatron and none of the format's pickles.
"""

import functools
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.weights.checkpoint.chunks import ADVICE, ChunkedTensors
from mcore_qwen35.weights.checkpoint.referred import CHECKSUMS, OriginTensors, referred_tensors
from mcore_qwen35.weights.checkpoint.trunk import DECODER_PREFIX, checkpoint_with_trunk, require_trunk_in_origin
from mcore_qwen35.weights.files import lock
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.lora.table import Merged
from mcore_qwen35.weights.sources.checkpoints import FROZEN_PREFIX, MANIFEST, MODEL_FILES, AbsentTrunk, Origin
from mcore_qwen35.weights.sources.text_files import read_json_object

INDEX = "tensors.json"


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def crc_of(values: Tensor) -> int:
    raw = values.contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(raw.numpy().data)


class CheckpointTensors(ChunkedTensors):
    """A checkpoint as a source of weights. Until it is closed, its lock stops the run from deleting the checkpoint."""

    def __init__(self, folder: Path, origin: Origin | None = None, parent: Path | None = None) -> None:
        """Opens the checkpoint, and checks its small files.

        Args:
            folder: The checkpoint's.
            origin: Says where its source is now, if that has moved.
            parent: Where the checkpoint that has its decoder layers is now, if it has none and that one has moved.
        """
        self._guard = (folder / MANIFEST).open("rb")
        lock(self._guard, shared=True, wait=True)
        manifest = json.load(self._guard)
        self.origin = origin or Origin.model_validate(manifest["origin"])
        for name, digest in manifest["sha256"].items():
            if sha256_of(folder / name) != digest:
                raise UserError(f"{folder / name} is damaged or was edited. {ADVICE}")
        super().__init__(folder, read_json_object(folder / INDEX, "the checkpoint"))
        self.has_recovered = False  # whether a damaged frozen chunk has been read from the run's source instead
        self._absent_trunk = AbsentTrunk.model_validate(manifest["trunk"]) if manifest.get("trunk") else None
        self._parent_folder = parent
        self._parent: CheckpointTensors | None = None

    def close(self) -> None:
        self._guard.close()
        if self._parent:
            self._parent.close()

    @functools.cached_property
    def _trunk(self) -> Source:
        """Opens the decoder layers, for a checkpoint that was trained from stored hidden states."""
        assert self._absent_trunk
        if not self._absent_trunk.checkpoint:
            require_trunk_in_origin(self._absent_trunk, self.origin)
            return OriginTensors(self.origin, self._model_config(), head=False)
        parent = checkpoint_with_trunk(self._absent_trunk, self._parent_folder)
        self._parent = CheckpointTensors(parent.folder, self.origin)
        return Merged.of(self._parent, parent, read_architecture(self._model_config(), "the checkpoint"))

    def _is_in_absent_trunk(self, key: str) -> bool:
        return self._absent_trunk is not None and key.startswith(DECODER_PREFIX)

    def dtype_of(self, key: str) -> torch.dtype:
        if not self._is_in_absent_trunk(key):
            return super().dtype_of(key)
        _ = self._trunk  # It opens the parent, if there is one.
        return self._parent.dtype_of(key) if self._parent else torch.float32  # That holds any origin's values.

    @functools.cached_property
    def referred(self) -> OriginTensors | None:
        """Opens the source, if the checkpoint leaves tensors there."""
        keys = [key for key, entry in self.index.items() if not entry["chunks"]]
        if not keys:
            return None
        config = self._model_config()
        checksums = read_json_object(self.folder / CHECKSUMS, "the checkpoint")
        reads_head = any(key.startswith(MTP_PREFIX) for key in keys)
        return referred_tensors(self.origin, config, checksums, reads_head)

    def _model_config(self) -> dict[str, Any]:
        return read_json_object(self.folder / MODEL_FILES / "config.json", "the checkpoint")

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if self._is_in_absent_trunk(key):
            self._trunk.read_into(key, box, out)
            return
        if key in self.index and not self.index[key]["chunks"] and self.referred:
            for block in box.blocks():
                # Going through the checkpoint's dtype rounds the values as they were when the run loaded them.
                values = torch.empty(block.shape, dtype=self.dtype_of(key))
                self.referred.read_into(key, block, values)
                out[block.inside(box)] = values
            return
        super().read_into(key, box, out)

    def _recover(self, key: str, number: int, damaged_archive: bytes, damage: str) -> Tensor:
        _, _, name, _, _ = self.index[key]["chunks"][number]
        if not (name.startswith(FROZEN_PREFIX) and self.origin.folder):
            raise UserError(f"{damage}. {ADVICE}")
        recovered = self._from_origin(key, number, damaged_archive)
        if recovered is None:
            raise UserError(
                f"{damage}, and {self.origin.folder}, which the run began from, doesn't hold those frozen weights. "
                "Restore either."
            )
        if not self.has_recovered:
            note(
                f"warning: {damage}. {self.origin.folder} has the same weights, and is read instead.", on_any_rank=True
            )
        self.has_recovered = True
        return recovered

    def _from_origin(self, key: str, number: int, damaged_archive: bytes) -> Tensor | None:
        """Returns a frozen chunk, if the run's source gives values that have its CRC."""
        entry = self.index[key]
        offset, shape, *_ = entry["chunks"][number]
        if not (self._origin_tensors and self._origin_tensors.has(key)):
            return None
        values = torch.empty(shape, dtype=self.dtype_of(key))
        self._origin_tensors.read_into(key, Box(tuple(offset), tuple(shape)), values)
        crc = crc_of(values)
        if "crcs" in entry:
            return values if crc == entry["crcs"][number] else None
        # An earlier release's index has no CRCs, but the archive holds its own in two places.
        return values if crc.to_bytes(4, "little") in damaged_archive else None

    @functools.cached_property
    def _origin_tensors(self) -> OriginTensors | None:
        config = self._model_config()
        try:
            return OriginTensors(self.origin, config, head="mtp" in self.origin.fingerprints)
        except UserError:
            return None
