"""A CRC for each block of a cache's files, so that damage is found by whoever reads it, and not by a pass over all."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.errors import RunError

SIZES = "sizes.json"
_DAMAGED = "damaged"  # a file that marks the cache to be built again
_BLOCK = 2**14  # A document is read by itself, so a larger block would be mostly waste.
# These grow with the tokens, and are checked as they are read. All others are read whole at the start in any case.
_READ_IN_PART = ("tokens.bin", "labels.bin", "weights.bin", "images.bin", "rows.bin", ".npy")


def _crc_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def _checksums(path: Path) -> bytes:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        return np.fromiter(map(zlib.crc32, blocks), np.uint32).tobytes()


def seal(folder: Path) -> None:
    """Writes the checksums of each file in a finished cache, and then the sizes of all."""
    for path in list(folder.iterdir()):
        _crc_file(path).write_bytes(_checksums(path))
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    (folder / SIZES).write_text(json.dumps(sizes))


def why_damaged(folder: Path) -> str | None:
    """Says what is wrong with a cache, if anything. One that an earlier release made has no checksums, and passes."""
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
    for name, _ in sizes:
        if name.endswith((*_READ_IN_PART, ".crc")):
            continue
        path = folder / name
        if _checksums(path) != _crc_file(path).read_bytes():
            return f"{path.name} fails its checksum"
    return None


class Checker:
    """Verifies parts of an array that is mapped from a cache's file. It must be given the whole array."""

    def __init__(self, values: "np.memmap[Any, Any]") -> None:
        self._path = Path(str(values.filename))
        self._header_bytes = values.offset
        self._row_bytes = values.strides[0]
        self._bytes = np.memmap(self._path, mode="r").view(np.ndarray)
        has_checksums = _crc_file(self._path).exists()
        self._expected = np.memmap(_crc_file(self._path), np.uint32, "r").view(np.ndarray) if has_checksums else None

    def __call__(self, start: int, stop: int) -> None:
        """Checks the blocks that hold these rows."""
        if self._expected is None:
            return
        first_byte = self._header_bytes + int(start) * self._row_bytes
        end_byte = self._header_bytes + int(stop) * self._row_bytes
        for offset in range(first_byte - first_byte % _BLOCK, end_byte, _BLOCK):
            block = self._bytes[offset : offset + _BLOCK]
            if zlib.crc32(block.data) != self._expected[offset // _BLOCK]:
                raise self._damaged(offset)

    def _damaged(self, start: int) -> RunError:
        way_out = f"Delete {self._path.parent}, and the next start builds it again"
        with contextlib.suppress(OSError):
            (self._path.parent / _DAMAGED).touch()
            way_out = "The same command builds it again, and goes on"
        return RunError(
            f"The data cache is damaged: the block at byte {start:,} of {self._path} fails its checksum. "
            f"Nothing was learnt from it. {way_out}."
        ).as_kind("damaged_cache")
