"""Writes sharded safetensors files a box at a time. The safetensors library needs a whole shard in memory."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.tensor_files import DTYPES, INDEX, StoredTensor
from mcore_qwen35.weights.progress import note_progress

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Planned(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def split_into_shards(tensors: Mapping[str, Planned]) -> list[dict[str, Planned]]:
    """Splits the tensors in order. One past the size of a shard has a shard to itself."""
    shards: list[dict[str, Planned]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.num_bytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.num_bytes
    return shards


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors"


def _header(tensors: Mapping[str, Planned]) -> tuple[bytes, dict[str, int]]:
    """Returns the bytes that begin the file, and where in the file each tensor starts."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    # Widest dtype first, so that every tensor is aligned with no gap before it.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name] = end
        end += tensor.num_bytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    content = len(text).to_bytes(8, "little") + text
    return content, {name: len(content) + start for name, start in starts.items()}


def create_shard(path: Path, tensors: Mapping[str, Planned]) -> dict[str, StoredTensor]:
    """Writes the header, and says where each tensor's values go. Values that the file holds already stay."""
    header, starts = _header(tensors)
    path.touch()
    with path.open("r+b") as file:
        file.write(header)
        file.truncate(len(header) + sum(tensor.num_bytes for tensor in tensors.values()))
    return {name: StoredTensor(path, starts[name], *tensor) for name, tensor in tensors.items()}


def write_box(target: StoredTensor, box: Box, values: Tensor) -> int:
    """`box` is a run of whole rows. Returns the bytes written."""
    raw = values.to(target.dtype).contiguous().view(-1).view(torch.uint8)
    with target.path.open("r+b") as file:
        file.seek(target.position(box.offset))
        written = file.write(raw.numpy().data)
    note_progress()
    return written


def write_index(folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
    index = {
        "metadata": {"total_size": sum(tensor.num_bytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].path.name for name in sorted(tensors)},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
