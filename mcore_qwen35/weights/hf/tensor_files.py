"""Reads and writes a folder of safetensors files, a box at a time.

The safetensors library can do neither in little memory. It writes only a whole shard at once. It reads by mapping the
file: with version 0.8, a 512 MiB tensor in slices of 8 MiB left 540 MB resident, and with its `pread` backend each
slice took 0.6 s.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.progress import note_progress
from mcore_qwen35.weights.sources.text_files import read_model_json

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
SHARD_BYTES = 5 * 10**9
NAMED_WEIGHTS = "transformers_weights"  # the key of config.json that may name the weights' file
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")
_MODEL_PREFIXES = re.compile(r"model\.(model\.|language_model\.)*")

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies in a safetensors file."""

    path: Path
    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def position(self, offset: tuple[int, ...]) -> int:
        """Returns the byte in the file at which an element begins."""
        strides = self.strides
        index = sum(at * strides[axis] for axis, at in enumerate(offset))
        return self.start + index * self.dtype.itemsize

    def read(self, box: Box | None = None) -> Tensor:
        """Reads from the box's first element to its last: whole rows, where the box holds some columns of them."""
        box = box or Box.whole(self.shape)
        first = self.position(box.offset)
        last = self.position(tuple(end - 1 for end in box.end))
        raw = self.read_bytes(first - self.start, last - first + self.dtype.itemsize)
        return raw.view(self.dtype).as_strided(box.shape, self.strides)

    def read_bytes(self, start: int, count: int) -> Tensor:
        raw = torch.empty(count, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start + start)
            if file.readinto(raw.numpy().data) != count:
                raise UserError(f"{self.path} became shorter while it was being read.")
        note_progress()
        return raw


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors that transformers would load, by their usual names. It reads only the files' headers."""
    entry = _entry_file(folder)
    stored = _read_shards(entry) if entry.name.endswith(".json") else read_header(entry)
    tensors = {}
    for name, tensor in stored.items():
        usual = usual_name(name)
        if usual in tensors:
            raise UserError(f"{folder} holds the tensor {usual} twice, once as {name}. Remove one.")
        tensors[usual] = tensor
    return tensors


def usual_name(name: str) -> str:
    """Some releases of transformers, and wrappers such as torch.compile's, save a tensor with extra prefixes."""
    name = _WRAPPERS.sub("", name)
    prefixes = _MODEL_PREFIXES.match(name)
    if not prefixes:
        return name
    prefix = "model.language_model." if "language_model" in prefixes[0] else "model."
    return prefix + name[prefixes.end() :]


def _entry_file(folder: Path) -> Path:
    """Returns the one file of weights, or their index. Saving over an older model leaves that one's files behind."""
    config = folder / "config.json"
    named = read_model_json(config).get(NAMED_WEIGHTS) if config.is_file() else None
    if named:
        return _inside(folder, str(named), config)
    only_file = folder / "model.safetensors"
    index = folder / INDEX
    # An index that lists model.safetensors belongs to it, and may add a file for the MTP head.
    if index.exists() and (not only_file.exists() or only_file.name in _weight_map(index).values()):
        return index
    if only_file.exists():
        return only_file
    if any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} has safetensors shards but no {INDEX}. Fetch the index too.")
    pickles = " Its PyTorch pickles are never opened: convert them to safetensors." if any(folder.glob("*.bin")) else ""
    raise SettingError(
        "{folder} holds no model.safetensors.{pickles} To start from random weights, {use_random_weights}.",
        folder=folder,
        pickles=pickles,
    )


def _weight_map(index: Path) -> dict[str, str]:
    files = read_model_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UserError(f"{index} has no weight_map from tensors to files.")
    return files


def _inside(folder: Path, name: str, named_in: Path) -> Path:
    """Refuses a name that leaves the folder. Links aren't resolved, since every file in the Hub's cache is one."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"{named_in} names {name}, which is outside its folder.")
    return folder / name


def _read_shards(index: Path) -> dict[str, StoredTensor]:
    files = _weight_map(index)
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(files.values())):
        in_file = read_header(_inside(index.parent, file, index))
        # As in transformers, a tensor that the index leaves out is loaded all the same.
        tensors |= {name: tensor for name, tensor in in_file.items() if files.get(name, file) == file}
    missing = files.keys() - tensors.keys()
    if missing:
        name = next(iter(missing))
        raise UserError(f"The tensor {name} is missing from {index.parent / files[name]}, where {index.name} puts it.")
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of one safetensors file, and checks that the file is long enough to hold them."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            length = int.from_bytes(file.read(8), "little")  # of the JSON that follows
            if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
                raise ValueError
            header = json.loads(file.read(length))
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__":
                tensors[name] = _describe(path, 8 + length, name, entry)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path} is truncated or no safetensors file (a Git LFS pointer?). Fetch it again.") from None
    needed = max((tensor.start + tensor.num_bytes for tensor in tensors.values()), default=0)
    if size < needed:
        raise UserError(f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Fetch it again.")
    return tensors


def _describe(path: Path, data_start: int, name: str, entry: dict[str, Any]) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise UserError(f"The tensor {name} in {path} has the dtype {entry['dtype']}, which is not supported.")
    begin, end = entry["data_offsets"]
    tensor = StoredTensor(path, data_start + begin, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    sizes_are_valid = all(type(size) is int and size >= 0 for size in (begin, *tensor.shape))
    if not sizes_are_valid or tensor.num_bytes != end - begin:
        raise ValueError(name)
    return tensor


class Planned(NamedTuple):
    """A tensor that is yet to be written."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def split_into_shards(tensors: Mapping[str, Planned]) -> list[dict[str, Planned]]:
    """Splits the tensors in order. A tensor that is larger than a shard gets a shard to itself."""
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
    # Largest dtype first, so that every tensor is aligned with no gap before it.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        tensor = tensors[name]
        starts[name] = end
        end += tensor.num_bytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(text) % 8
    text += b" " * padding
    content = len(text).to_bytes(8, "little") + text
    return content, {name: len(content) + start for name, start in starts.items()}


def create_shard(path: Path, tensors: Mapping[str, Planned]) -> dict[str, StoredTensor]:
    """Writes the header, and says where each tensor's values go. Values that the file holds already stay."""
    header, starts = _header(tensors)
    path.touch()
    with path.open("r+b") as file:
        file.write(header)
        file.truncate(len(header) + sum(tensor.num_bytes for tensor in tensors.values()))
    return {name: StoredTensor(path, starts[name], tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def write_box(target: StoredTensor, box: Box, values: Tensor) -> int:
    """Writes values in the target's dtype, and returns how many bytes. `box` must be contiguous in the file."""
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
