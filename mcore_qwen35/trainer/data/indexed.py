"""Checks and maps Megatron's .bin and .idx files, and writes them with Megatron's builder.

Megatron's own reader imports torch, which takes 9 s. `prepare` and the launcher have no other need of it.

An .idx holds a header, an int32 length for each sequence, an int64 byte offset for each sequence, and an int64 index
for each document.
"""

import contextlib
import filecmp
import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.cache import cached
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.provenance import Provenance
from mcore_qwen35.trainer.data.readers.locations import Location, indexed_files
from mcore_qwen35.trainer.data.token_rows import check_vocabulary
from mcore_qwen35.trainer.runtime.privacy import keep_as_private
from mcore_qwen35.weights.files import private_partial

_HEADER = struct.Struct("<9sQBQQ")  # mark, version, type of token, sequences, documents
_MARK = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 2**22


def open_indexed(location: Location, vocab_size: int, cache_root: Path) -> Corpus:
    """Maps the .bin in place. Only the documents' bounds and the digest are cached."""
    try:
        dtype, count = _read_header(location)
        folder = cached(
            cache_root,
            (location.identity(), vocab_size),
            lambda folder: _scan(folder, location, dtype, count, vocab_size),
            location.files,
        )
        tokens = np.memmap(location.files[0], dtype=dtype, mode="r")
    except OSError as error:
        raise UserError(f"{location.key}: can't read {error.filename}: {error.strerror}.") from None
    bounds = np.memmap(folder / "bounds.bin", dtype=np.int64, mode="r")
    return Corpus(
        location=location,
        tokens=tokens,
        labels=tokens,
        bounds=bounds,
        is_text=True,
        notes=[],
        digest=(folder / "digest").read_text(),
        provenance=Provenance(location.source.path, bounds, []),
    )


def _read_header(location: Location) -> tuple[np.dtype[Any], int]:
    """Returns the tokens' type and the number of sequences."""
    data, index = location.files
    with index.open("rb") as file, data.open("rb"):  # The .bin is opened only to see that it can be.
        header = file.read(_HEADER.size).ljust(_HEADER.size)
    mark, version, code, count, documents = _HEADER.unpack(header)
    if mark != _MARK or version != 1 or code not in _TYPES:
        raise UserError(f"{location.key}: {index} is not a Megatron index of token ids.")
    if index.stat().st_size < _HEADER.size + 12 * count + 8 * documents:
        raise UserError(f"{location.key}: {index} is cut short. Copy or write it again.")
    if not (count and data.stat().st_size):
        raise UserError(f"{location} is empty.")
    return np.dtype(_TYPES[code]), count


def _scan(folder: Path, location: Location, dtype: np.dtype[Any], count: int, vocab_size: int) -> None:
    """Reads both files once, so that a bad token stops a run at its start and not days into it."""
    data, index = location.files
    digest = hashlib.sha256(dtype.str.encode())
    end = 0
    mismatch = UserError(f"{location.key}: {index} does not describe {data}. One is cut short, or from another pair.")
    with (folder / "bounds.bin").open("wb") as bounds:
        bounds.write(np.int64(0).tobytes())
        for first in range(0, count, _BLOCK):
            size = min(_BLOCK, count - first)
            lengths = np.fromfile(index, "<i4", size, offset=_HEADER.size + 4 * first)
            pointers = np.fromfile(index, "<i8", size, offset=_HEADER.size + 4 * count + 8 * first)
            ends = end + np.cumsum(lengths, dtype=np.int64)
            if (lengths < 0).any() or (pointers != (ends - lengths) * dtype.itemsize).any():
                raise mismatch
            bounds.write(ends.tobytes())
            digest.update(lengths.tobytes())
            end = int(ends[-1])
    if data.stat().st_size != end * dtype.itemsize:
        raise mismatch
    with data.open("rb") as file:
        while block := file.read(_BLOCK * dtype.itemsize):
            check_vocabulary(np.frombuffer(block, dtype).astype(np.int64), vocab_size, str(data), "token id")
            digest.update(block)
    (folder / "digest").write_text(digest.hexdigest())


def check_writable(corpus: Corpus, prefix: str) -> None:
    """Refuses a corpus that a .bin can't hold, and a prefix whose files are not a Megatron dataset's."""
    if corpus.location.kind == "indexed":
        raise UserError(f"{corpus.location} is a .bin and .idx already.")
    if not corpus.is_text:
        raise UserError(f"{corpus.location} is not text. A .bin has no place for labels, so its masks would be lost.")
    data, index = indexed_files(prefix)
    with contextlib.suppress(OSError), index.open("rb") as file:
        if file.read(len(_MARK)) == _MARK:
            return
    for path in (data, index):
        if path.exists():
            raise UserError(f"{path} exists and is not part of a Megatron dataset. Move it, or use another prefix.")


def write_indexed(corpus: Corpus, prefix: str, vocab_size: int, overwrite: bool) -> None:
    """Writes `prefix`.bin and `prefix`.idx. Existing files with other contents are replaced only with `overwrite`."""
    from mcore_qwen35.compat.device import start_device

    start_device()
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    data, index = indexed_files(prefix)
    try:
        data.parent.mkdir(parents=True, exist_ok=True)
        with private_partial(data) as partial_data, private_partial(index) as partial_index:
            for partial in (partial_data, partial_index):
                partial.touch()
                keep_as_private(partial, corpus.location.files)
            builder = IndexedDatasetBuilder(str(partial_data), dtype=DType.optimal_dtype(vocab_size))
            for start, end in zip(corpus.bounds[:-1], corpus.bounds[1:], strict=True):
                length = int(end - start)
                if length >= 2**31:
                    raise UserError(f"{corpus.location} has a document of {length:,} tokens; an .idx holds 2**31 - 1.")
                corpus.check(start, end)
                builder.add_document(corpus.tokens[start:end], [length])
            builder.finalize(str(partial_index))
            for old, new in ((data, partial_data), (index, partial_index)):
                if old.exists() and not overwrite and not filecmp.cmp(old, new, shallow=False):
                    raise UserError(f"{old} holds another dataset. Use another prefix, or pass --overwrite.")
            partial_data.replace(data)
            partial_index.replace(index)
    except OSError as error:
        raise UserError(f"Can't write {prefix}.bin and .idx: {error.strerror}.") from None
