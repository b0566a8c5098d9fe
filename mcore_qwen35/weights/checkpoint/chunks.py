"""Reads boxes of the tensors in a `torch_dist` checkpoint, given an index of their chunks."""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.checkpoint.chunk_archive import ArchiveReader
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.progress import note_progress

ADVICE = "Restore it, or move that checkpoint away to use an earlier one."
# By key: its shape, dtype and chunks, and if it is frozen their CRCs. One that is left in the source has no chunks.
# A chunk is [offset, shape, file name, first byte, length in bytes].
Index = dict[str, dict[str, Any]]


class ChunkedTensors:
    """The files in `folder` as a source of weights."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.index = index
        self._archives = ArchiveReader()
        self._extents = functools.lru_cache(maxsize=8)(self._find_extents)
        self._chunk = functools.lru_cache(maxsize=2)(self._read_chunk)

    def dtype_of(self, key: str) -> torch.dtype:
        return getattr(torch, self.index[key]["dtype"])

    def shapes_under(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the tensors whose keys begin with `prefix`, by the rest of the key."""
        keys = [key for key in self.index if key.startswith(prefix)]
        return {key.removeprefix(prefix): tuple(self.index[key]["shape"]) for key in keys}

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self.index:
            raise UserError(f"The checkpoint {self.folder} lacks the tensor {key}.")
        starts, ends = self._extents(key)
        overlaps_on_axis = (starts < box.end) & (ends > box.offset)
        filled = 0
        for number in np.flatnonzero(overlaps_on_axis.all(axis=1)):
            offset, shape, *_ = self.index[key]["chunks"][number]
            stored = Box(tuple(offset), tuple(shape))
            part = stored.intersection(box)
            if part:
                out[part.inside(box)] = self._chunk(key, int(number))[part.inside(stored)]
                filled += part.size
        if filled != box.size:
            raise UserError(f"The checkpoint {self.folder} holds {key} as {self.index[key]['shape']}, without {box}.")

    def _find_extents(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each chunk starts and ends, as two arrays of [chunk, axis]."""
        chunks = self.index[key]["chunks"]
        offsets = np.array([offset for offset, *_ in chunks])
        shapes = np.array([shape for _, shape, *_ in chunks])
        return offsets, offsets + shapes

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
        return self._recover(key, number, archive.getvalue(), damage)

    def _recover(self, key: str, number: int, damaged_archive: bytes, damage: str) -> Tensor:
        """Returns a damaged chunk from somewhere else, or raises. `damage` says where it is."""
        raise UserError(f"{damage}. {ADVICE}")
