"""Reads a checkpoint's tensors, which are in Megatron's `torch_dist` format, a box at a time.

Reading goes by a JSON index, so it needs no ranks, no Megatron and none of the format's pickles.
"""

import functools
import hashlib
import io
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.checkpoint.chunk_archive import ArchiveReader
from mcore_qwen35.weights.checkpoint.referred import CHECKSUMS, OriginTensors, referred_tensors
from mcore_qwen35.weights.files import lock
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.progress import note_progress
from mcore_qwen35.weights.sources.checkpoints import FROZEN_PREFIX, MANIFEST, MODEL_FILES, Origin
from mcore_qwen35.weights.sources.text_files import read_json_object

INDEX = "tensors.json"
_ADVICE = "Restore it, or move that checkpoint away to use an earlier one."
# By key: its shape, dtype and chunks, and if it is frozen their CRCs. One that is left in the source has no chunks.
Index = dict[str, dict[str, Any]]


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def crc_of(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().view(-1).view(torch.uint8).numpy().data)


class CheckpointTensors:
    """While one is open, the run that wrote the checkpoint doesn't delete it."""

    def __init__(self, folder: Path, origin: Origin | None = None) -> None:
        """`origin` says where the checkpoint's source is now, if it has moved."""
        self.folder = folder
        self._guard = (folder / MANIFEST).open("rb")
        lock(self._guard, shared=True, wait=True)
        manifest = json.load(self._guard)
        self.origin = origin or Origin.model_validate(manifest["origin"])
        for name, digest in manifest["sha256"].items():
            if sha256_of(folder / name) != digest:
                raise UserError(f"{folder / name} is damaged or was edited. {_ADVICE}")
        self.index = read_json_object(folder / INDEX, "the checkpoint")
        self.has_recovered = False  # a frozen chunk that was damaged, from the run's source
        self._archives = ArchiveReader()
        self._extents = functools.lru_cache(maxsize=8)(self._find_extents)
        self._chunk = functools.lru_cache(maxsize=2)(self._read_chunk)

    def close(self) -> None:
        self._guard.close()

    @functools.cached_property
    def referred(self) -> OriginTensors | None:
        """Opens the source, if the checkpoint leaves tensors there."""
        if not (keys := [key for key, entry in self.index.items() if not entry["chunks"]]):
            return None
        config, checksums = (
            read_json_object(self.folder / name, "the checkpoint") for name in (f"{MODEL_FILES}/config.json", CHECKSUMS)
        )
        return referred_tensors(self.origin, config, checksums, any(key.startswith(MTP_PREFIX) for key in keys))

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
            offset, shape, *_ = self.index[key]["chunks"][number]
            stored = Box(tuple(offset), tuple(shape))
            if part := stored.intersection(box):
                out[part.inside(box)] = self._chunk(key, int(number))[part.inside(stored)]
                filled += part.size
        if filled != box.size:
            raise UserError(f"The checkpoint {self.folder} holds {key} as {self.index[key]['shape']}, without {box}.")

    def _find_extents(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        chunks = np.array([chunk[:2] for chunk in self.index[key]["chunks"]])
        return chunks[:, 0], chunks.sum(axis=1)

    def _read_chunk(self, key: str, number: int) -> Tensor:
        _, shape, name, start, length = self.index[key]["chunks"][number]
        path = self.folder / Path(name).name
        archive = io.BytesIO()
        # What zipfile and torch raise for a damaged archive is documented nowhere, and is of a dozen kinds.
        try:
            with path.open("rb") as file:
                file.seek(start)
                archive = io.BytesIO(file.read(length))
            note_progress()
            return self._archives.read(archive, self.dtype_of(key), tuple(shape))
        except MemoryError:
            raise
        except Exception:
            damage = f"{path} is damaged between bytes {start:,} and {start + length:,}"
        if not (name.startswith(FROZEN_PREFIX) and self.origin.folder):
            raise UserError(f"{damage}. {_ADVICE}")
        recovered = self._from_origin(key, number, archive.getvalue())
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
        config = read_json_object(self.folder / MODEL_FILES / "config.json", "the checkpoint")
        try:
            return OriginTensors(self.origin, config, head="mtp" in self.origin.fingerprints)
        except UserError:
            return None
