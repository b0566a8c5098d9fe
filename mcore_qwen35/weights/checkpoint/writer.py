"""Writes a checkpoint's tensors in Megatron's `torch_dist` format, with no collective.

Each rank writes one file of chunks and a list of them, and the first rank then joins the lists. `dcp.save` writes the
same format, but gathers its plans and results in collectives, where the group's timeout ends a slow save.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from mcore_qwen35.weights.checkpoint.chunks import Index
from mcore_qwen35.weights.checkpoint.reader import INDEX, crc_of
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.progress import FLUSH_BYTES, note_progress

_MEGATRON_METADATA = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class Piece(NamedTuple):
    """One rank's box of a global tensor, with its values."""

    key: str
    global_shape: tuple[int, ...]
    box: Box
    values: Tensor


def split_into_chunks(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Cuts pieces into the chunks that are stored, so that no reader needs a whole piece in memory."""
    for piece in pieces:
        for block in piece.box.blocks():
            yield piece._replace(box=block, values=piece.values[block.inside(piece.box)])


def _list_path(folder: Path, prefix: str, rank: int) -> Path:
    return folder / f"{prefix}__{rank}.chunks.json"


def write_pieces(pieces: Iterable[Piece], folder: Path, rank: int, prefix: str = "") -> None:
    """Writes this rank's file of chunks, and lists them for `collect_index`.

    Args:
        pieces: What this rank saves.
        folder: The checkpoint's folder.
        rank: This rank, which names its files.
        prefix: Given for frozen tensors, whose files it begins. Their CRCs go in the index too, to outlive the file.
    """
    torch.serialization.set_crc32_options(True)
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{prefix}__{rank}_0.distcp"
    index: Index = {}
    flushed = 0
    with (folder / name).open("wb") as file:
        for key, global_shape, box, values in split_into_chunks(pieces):
            start = file.tell()
            # Of a view, torch.save would write the whole storage.
            torch.save(values.clone(memory_format=torch.contiguous_format), file)
            end = file.tell()
            dtype = str(values.dtype).removeprefix("torch.")
            entry = index.setdefault(key, {"shape": global_shape, "dtype": dtype, "chunks": []})
            entry["chunks"].append([box.offset, box.shape, name, start, end - start])
            if prefix:
                entry.setdefault("crcs", []).append(crc_of(values))
            if end - flushed >= FLUSH_BYTES:
                _flush(file)
                flushed = end
            note_progress()
        _flush(file)
    if not index:
        (folder / name).unlink()
    _list_path(folder, prefix, rank).write_text(json.dumps(index))


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def collect_index(folder: Path, ranks: int, prefix: str = "") -> Index:
    """Joins and removes the ranks' lists, once all have written pieces that cover every tensor exactly once."""
    index: Index = {}
    for rank in range(ranks):
        path = _list_path(folder, prefix, rank)
        for key, entry in json.loads(path.read_bytes()).items():
            if key in index:
                index[key]["chunks"] += entry["chunks"]
                if "crcs" in entry:
                    index[key]["crcs"] += entry["crcs"]
            else:
                index[key] = entry
        path.unlink()
        note_progress()
    for key, entry in index.items():
        _check_covered(key, entry)
    return index


def _check_covered(key: str, entry: dict[str, Any]) -> None:
    """torch's own check compares every two chunks of a tensor, which takes a minute with 512 experts."""
    sizes = {tuple(offset): math.prod(shape) for offset, shape, *_ in entry["chunks"]}
    has_duplicates = len(sizes) != len(entry["chunks"])
    if has_duplicates or sum(sizes.values()) != math.prod(entry["shape"]):
        raise ValueError(f"the ranks' pieces don't cover {key} exactly once")


def write_index(folder: Path, index: Index) -> None:
    """Writes the index that we read by, and the files that Megatron's own loader reads by."""
    (folder / INDEX).write_text(json.dumps(index, separators=(",", ":")))
    note_progress()
    _write_torch_metadata(folder, index)
    (folder / "metadata.json").write_text(json.dumps(_MEGATRON_METADATA))
    torch.save({}, folder / "common.pt")
    note_progress()


def _write_torch_metadata(folder: Path, index: Index) -> None:
    from torch.distributed.checkpoint import FileSystemWriter

    # The name is private, but every `.metadata` file is a pickle that refers to it.
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import (
        ChunkStorageMetadata,
        Metadata,
        MetadataIndex,
        TensorProperties,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.storage import WriteResult

    metadata = Metadata({})
    results = []
    for key, entry in index.items():
        chunks = []
        for number, (offset, shape, name, start, length) in enumerate(entry["chunks"]):
            chunks.append(ChunkStorageMetadata(torch.Size(offset), torch.Size(shape)))
            location = _StorageInfo(name, start, length)
            results.append(WriteResult(MetadataIndex(key, offset, number), length, location))
        if chunks:
            properties = TensorProperties(dtype=getattr(torch, entry["dtype"]))
            metadata.state_dict_metadata[key] = TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
    FileSystemWriter(folder).finish(metadata, [results])
