"""A CRC for each block of a cache's files, so that damage is found by whoever reads it, and not by a pass over all."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.errors import RunError

SIZES, _DAMAGED = "sizes.json", "damaged"
_BLOCK = 2**14  # A document is read by itself, so a larger block would be mostly waste.
# These grow with the tokens, and are checked as they are read. All others are read whole at the start in any case.
_READ_IN_PART = ("tokens.bin", "labels.bin", "weights.bin", "images.bin", "rows.bin", ".npy")


def _crc_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def _checksums(path: Path) -> bytes:
    with path.open("rb") as file:
        return np.fromiter(map(zlib.crc32, iter(lambda: file.read(_BLOCK), b"")), np.uint32).tobytes()


def seal(folder: Path) -> None:
    for path in list(folder.iterdir()):
        _crc_file(path).write_bytes(_checksums(path))
    (folder / SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in folder.iterdir()}))


def why_damaged(folder: Path) -> str | None:
    """A cache that an earlier release made has no checksums, and passes."""
    if (folder / _DAMAGED).exists():
        return "a run found a block that fails its checksum"
    if not ((folder / SIZES).exists() or any(folder.glob("*.crc"))):
        return None
    try:
        sizes = json.loads((folder / SIZES).read_bytes()).items()
    except (FileNotFoundError, ValueError, AttributeError):
        return f"{SIZES} can't be read"
    for name, size in sizes:
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or not its {size:,} bytes"
    for path in (folder / name for name, _ in sizes if not name.endswith((*_READ_IN_PART, ".crc"))):
        if _checksums(path) != _crc_file(path).read_bytes():
            return f"{path.name} fails its checksum"
    return None


class Checker:
    """It is for a whole array that is mapped from a cache's file."""

    def __init__(self, values: "np.memmap[Any, Any]") -> None:
        self._path, self._first, self._row = Path(str(values.filename)), values.offset, values.strides[0]
        self._bytes = np.memmap(self._path, mode="r").view(np.ndarray)
        has_checksums = _crc_file(self._path).exists()
        self._expected = np.memmap(_crc_file(self._path), np.uint32, "r").view(np.ndarray) if has_checksums else None

    def __call__(self, start: int, stop: int) -> None:
        """Checks the blocks that hold these rows."""
        if self._expected is None:
            return
        first, end = (self._first + int(row) * self._row for row in (start, stop))
        for block in range(first // _BLOCK, -(-end // _BLOCK)):
            if zlib.crc32(self._bytes[block * _BLOCK :][:_BLOCK].data) != self._expected[block]:
                raise self._damaged(block * _BLOCK)

    def _damaged(self, start: int) -> RunError:
        way_out = f"Delete {self._path.parent}, and the next start builds it again"
        with contextlib.suppress(OSError):
            (self._path.parent / _DAMAGED).touch()
            way_out = "The same command builds it again, and goes on"
        return RunError(
            f"The data cache is damaged: the block at byte {start:,} of {self._path} fails its checksum. "
            f"Nothing was learnt from it. {way_out}."
        ).as_kind("damaged_cache")
