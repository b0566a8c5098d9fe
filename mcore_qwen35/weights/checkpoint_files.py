"""A checkpoint's tensors: written in Megatron's `torch_dist` format, and read back a box at a time.

Reading goes by a JSON index, so it needs no ranks, no Megatron and none of the format's pickles.
"""

import dataclasses
import functools
import hashlib
import io
import json
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.hf.boxes import Box
from mcore_qwen35.hf.table import MTP_PREFIX
from mcore_qwen35.runtime.files import lock
from mcore_qwen35.sources.checkpoints import MANIFEST, MODEL_FILES, Origin
from mcore_qwen35.sources.text_files import read_json_object
from mcore_qwen35.weights.referred import CHECKSUMS, ReferredTensors

INDEX = "tensors.json"
_ADVICE = "Restore it, or move that checkpoint away to use an earlier one."
Index = dict[str, dict[str, Any]]  # by key: its shape, dtype and chunks. One that is left in the source has no chunks.


class Piece(NamedTuple):
    key: str
    global_shape: tuple[int, ...]
    box: Box
    values: Tensor


def plan_chunks(pieces: Sequence[Piece]) -> tuple[list[Any], dict[tuple[str, tuple[int, ...]], Tensor]]:
    """Returns torch's items to write, and the values of each by its key and offset."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    items, values = [], {}
    for key, global_shape, box, tensor in pieces:
        for block in box.blocks():
            chunk = ChunkStorageMetadata(torch.Size(block.offset), torch.Size(block.shape))
            data = TensorWriteData(chunk, TensorProperties(dtype=tensor.dtype), torch.Size(global_shape))
            items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
            values[key, block.offset] = tensor[block.inside(box)]
    return items, values


def write_pieces(pieces: Sequence[Piece], folder: Path, group: dist.ProcessGroup, others: Index | None = None) -> Index:
    """All ranks call it, with pieces that cover every tensor exactly once. It fails on all ranks or on none.

    `others` are further tensors of the checkpoint, whose files are in place. The first rank is returned the index.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
    from torch.distributed.checkpoint.planner import SavePlan

    items, values = plan_chunks(pieces)

    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self) -> SavePlan:
            return SavePlan(items)

        def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Any]:
            """torch's own check compares every two chunks of a tensor, which takes a minute with 512 experts."""
            plans, metadata = create_default_global_save_plan(all_plans)
            for key, tensor in metadata.state_dict_metadata.items():
                _check_covered(key, tensor)
            return plans, metadata

        def resolve_data(self, write_item: Any) -> Tensor:
            return values[write_item.index.fqn, tuple(write_item.index.offset)]

    class Writer(dcp.FileSystemWriter):
        def finish(self, metadata: Any, results: list[list[Any]]) -> None:
            written = next((result for some in results for result in some), None)
            results = [*results, _as_written(others or {}, metadata, written)]
            super().finish(metadata, results)
            # torch 2.11 records the chunks' places only in a copy of the metadata.
            metadata.storage_data = {result.index: result.storage_data for some in results for result in some}

    torch.serialization.set_crc32_options(True)
    writer, index = Writer(folder, per_thread_copy_ahead=0), {}
    metadata = dcp.save({}, storage_writer=writer, planner=Planner(flatten_state_dict=False), process_group=group)
    if group.rank() == 0:
        index = (others or {}) | _index(metadata)
        (folder / INDEX).write_text(json.dumps(index, separators=(",", ":")))
        # What Megatron's own loader looks for.
        backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (folder / "metadata.json").write_text(
            json.dumps(backends | {"common_backend": "torch", "common_backend_version": 1})
        )
        torch.save({}, folder / "common.pt")
    return index


def _as_written(index: Index, metadata: Any, like: Any) -> list[Any]:
    """Adds the tensors to torch's `metadata`, and returns a result like `like` for each of their chunks."""
    from torch.distributed.checkpoint import metadata as kinds

    results = []
    for key, entry in ((key, entry) for key, entry in index.items() if entry["chunks"]):
        chunks = [kinds.ChunkStorageMetadata(*map(torch.Size, chunk[:2])) for chunk in entry["chunks"]]
        properties = kinds.TensorProperties(dtype=getattr(torch, entry["dtype"]))
        metadata.state_dict_metadata[key] = kinds.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
        for number, (offset, _, name, start, length) in enumerate(entry["chunks"]):
            place = dataclasses.replace(like.storage_data, relative_path=name, offset=start, length=length)
            results.append(
                dataclasses.replace(like, index=kinds.MetadataIndex(key, offset, number), storage_data=place)
            )
    return results


def _check_covered(key: str, tensor: Any) -> None:
    sizes = {chunk.offsets: chunk.sizes.numel() for chunk in tensor.chunks}
    if len(sizes) != len(tensor.chunks) or sum(sizes.values()) != tensor.size.numel():
        raise ValueError(f"the ranks' pieces don't cover {key} exactly once")


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _index(metadata: Any) -> dict[str, Any]:
    places = {(index.fqn, tuple(index.offset)): place for index, place in metadata.storage_data.items()}
    return {
        key: {
            "shape": list(tensor.size),
            "dtype": str(tensor.properties.dtype).removeprefix("torch."),
            "chunks": [
                [list(chunk.offsets), list(chunk.sizes), place.relative_path, place.offset, place.length]
                for chunk in tensor.chunks
                for place in [places[key, tuple(chunk.offsets)]]
            ],
        }
        for key, tensor in metadata.state_dict_metadata.items()
    }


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
            # torch writes a CRC for each record of its archive, and never checks it.
            if zipfile.ZipFile(archive).testzip() is None:
                archive.seek(0)
                return torch.load(archive, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
            pass
        raise UserError(f"{path} is damaged between bytes {start:,} and {start + length:,}. {_ADVICE}")
