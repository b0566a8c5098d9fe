"""Reads boxes out of a folder of safetensors files.

It makes plain reads. Reading a 512 MiB tensor in slices of 8 MiB through safetensors 0.8 left 540 MB resident, since
that maps the file, and with its `pread` backend each slice took 0.6 s.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.progress import note_progress
from mcore_qwen35.weights.sources.text_files import read_json_object

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
NAMED_WEIGHTS = "transformers_weights"  # a key of config.json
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


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def position(self, offset: tuple[int, ...]) -> int:
        """Returns where in the file an element lies."""
        index = sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(offset))
        return self.start + index * self.dtype.itemsize

    def read(self, box: Box | None = None) -> Tensor:
        """Reads from the box's first element to its last: whole rows, where the box holds some columns of them."""
        box = box or Box.whole(self.shape)
        first = self.position(box.offset)
        last = self.position(tuple(at + length - 1 for at, length in zip(box.offset, box.shape, strict=True)))
        raw = self.read_bytes(first - self.start, last - first + self.dtype.itemsize)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return raw.view(self.dtype).as_strided(box.shape, strides)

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
    named = read_json_object(config, "model.path").get(NAMED_WEIGHTS) if config.is_file() else None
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
    raise UserError(
        f"{folder} holds no model.safetensors.{pickles} To start from random weights, set model.init: random."
    )


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json_object(index, "model.path").get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UserError(f"{index} has no weight_map from tensors to files.")
    return files


def _inside(folder: Path, name: str, named_in: Path) -> Path:
    """It goes by the spelling, not the target: the Hub's cache makes every file a link to somewhere else."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"{named_in} names {name}, which is outside its folder.")
    return folder / name


def _read_shards(index: Path) -> dict[str, StoredTensor]:
    files = _weight_map(index)
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(files.values())):
        held = read_header(_inside(index.parent, file, index))
        # As in transformers, a tensor that the index leaves out is loaded all the same.
        tensors |= {name: tensor for name, tensor in held.items() if files.get(name, file) == file}
    for name in files.keys() - tensors.keys():
        raise UserError(f"The tensor {name} is missing from {index.parent / files[name]}, where {index.name} puts it.")
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
                raise ValueError
            header = json.loads(file.read(length))
        tensors = {
            name: _describe(path, 8 + length, name, entry) for name, entry in header.items() if name != "__metadata__"
        }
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
    if any(type(size) is not int or size < 0 for size in (begin, *tensor.shape)) or tensor.num_bytes != end - begin:
        raise ValueError(name)
    return tensor
