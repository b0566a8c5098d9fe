"""Reads a checkpoint's tensors, which are in Megatron's `torch_dist` format, a box at a time.

Reading goes by a JSON index, so it needs no ranks, no Megatron and none of the format's pickles.
"""

import functools
import hashlib
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.hf.boxes import Box
from mcore_qwen35.hf.table import MTP_PREFIX
from mcore_qwen35.runtime.files import lock
from mcore_qwen35.runtime.progress import note_progress
from mcore_qwen35.sources.checkpoints import MANIFEST, MODEL_FILES, Origin
from mcore_qwen35.sources.text_files import read_json_object
from mcore_qwen35.weights.chunk_archive import ArchiveReader
from mcore_qwen35.weights.referred import CHECKSUMS, ReferredTensors

INDEX = "tensors.json"
_ADVICE = "Restore it, or move that checkpoint away to use an earlier one."
Index = dict[str, dict[str, Any]]  # by key: its shape, dtype and chunks. One that is left in the source has no chunks.


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class CheckpointTensors:
    """While one is open, the run that wrote the checkpoint doesn't delete it."""

    def __init__(self, folder: Path, origin: Origin | None = None) -> None:
        """`origin` says where the checkpoint's source is now, if it has moved."""
        self.folder = folder
        self._guard = (folder / MANIFEST).open("rb")
        lock(self._guard, shared=True, wait=True)
        manifest = json.load(self._guard)
        self._origin = origin or Origin.model_validate(manifest["origin"])
        for name, digest in manifest["sha256"].items():
            if sha256_of(folder / name) != digest:
                raise UserError(f"{folder / name} is damaged or was edited. {_ADVICE}")
        self.index = read_json_object(folder / INDEX, "the checkpoint")
        self._archives = ArchiveReader()
        self._extents = functools.lru_cache(maxsize=8)(self._find_extents)
        self._chunk = functools.lru_cache(maxsize=2)(self._read_chunk)

    def close(self) -> None:
        self._guard.close()

    @functools.cached_property
    def referred(self) -> ReferredTensors | None:
        """Opens the source, if the checkpoint leaves tensors there."""
        if not (keys := [key for key, entry in self.index.items() if not entry["chunks"]]):
            return None
        config, checksums = (
            read_json_object(self.folder / name, "the checkpoint") for name in (f"{MODEL_FILES}/config.json", CHECKSUMS)
        )
        return ReferredTensors(self._origin, config, checksums, any(key.startswith(MTP_PREFIX) for key in keys))

    def dtype_of(self, key: str) -> torch.dtype:
        return getattr(torch, self.index[key]["dtype"])

    def shapes_under(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Returns the shapes by the rest of the key."""
        return {
            key.removeprefix(prefix): tuple(held["shape"]) for key, held in self.index.items() if key.startswith(prefix)
        }

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self.index:
            raise UserError(f"The checkpoint {self.folder} lacks the tensor {key}.")
        if not self.index[key]["chunks"] and self.referred:
            for block in box.blocks():  # They are rounded as they were when the run loaded them.
                self.referred.read_into(key, block, values := torch.empty(block.shape, dtype=self.dtype_of(key)))
                out[block.inside(box)] = values
            return
        starts, ends = self._extents(key)
        filled = 0
        for number in np.flatnonzero(((starts < np.add(box.offset, box.shape)) & (ends > box.offset)).all(axis=1)):
            offset, shape, *place = self.index[key]["chunks"][number]
            stored = Box(tuple(offset), tuple(shape))
            if part := stored.intersection(box):
                out[part.inside(box)] = self._chunk(*place)[part.inside(stored)]
                filled += part.size
        if filled != box.size:
            raise UserError(f"The checkpoint {self.folder} holds {key} as {self.index[key]['shape']}, without {box}.")

    def _find_extents(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        chunks = np.array([chunk[:2] for chunk in self.index[key]["chunks"]])
        return chunks[:, 0], chunks.sum(axis=1)

    def _read_chunk(self, name: str, start: int, length: int) -> Tensor:
        path = self.folder / Path(name).name
        try:
            with path.open("rb") as file:
                file.seek(start)
                archive = io.BytesIO(file.read(length))
            note_progress()
            return self._archives.read(archive)
        except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
            raise UserError(f"{path} is damaged between bytes {start:,} and {start + length:,}. {_ADVICE}") from None
