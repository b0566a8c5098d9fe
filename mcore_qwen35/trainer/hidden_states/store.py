"""A store of hidden states on the disk. docs/hidden-states.md describes the format.

The manifest and the index are written first, and say where every document will lie. Each shard then appears under its
name once it is whole. So ranks need not talk to each other, and a resumed capture only writes the missing shards.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors.numpy import save
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.trainer.hidden_states.documents import KeyIndex, key_of
from mcore_qwen35.weights.files import sync, write_whole
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.tensor_files import Planned, StoredTensor, create_shard, read_header, write_box
from mcore_qwen35.weights.progress import note_progress

FORMAT_VERSION = 1
MANIFEST = "store.json"
INDEX = "index.safetensors"
PARTIAL = ".partial"
_CRCS = "crcs"  # in a shard: [tensors, documents]
_CHECKSUM = "checksum"  # the manifest's own, of all its other fields


class Manifest(BaseModel):
    """The contents of store.json. The fields' names are part of the stored format."""

    format_version: int = FORMAT_VERSION
    model: str  # `model.path` as it was written
    trunk: str  # its fingerprint
    architecture: dict[str, Any]
    tokenizer: str  # a digest of the tokenizer's files
    chat_template: str | None
    seq_length: int
    packing: bool
    dtype: str
    tensors: list[str]  # `hidden`, after the final norm; and `layer_N`, the output of a zero-based layer
    documents: int
    tokens: int
    index_sha256: str

    def other_model(self, trunk: str, model: Architecture) -> str | None:
        """Says how a model differs from the one that made the states, if it does."""
        for name, value in model.model_dump(mode="json").items():
            if self.architecture.get(name, value) != value:
                return f"whose {name} is {self.architecture[name]} and not {value}"
        return None if trunk == self.trunk else "which had other weights than model.path has"

    @property
    def seed(self) -> bytes:
        """Goes into every CRC, so that a shard of another store fails."""
        return f"{self.trunk} {self.index_sha256}".encode()


def _checksum_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _manifest_text(values: Mapping[str, Any]) -> str:
    return json.dumps({**values, _CHECKSUM: _checksum_of(values)}, indent=1)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    damaged = UserError(f"{path} is damaged or was edited. Restore it, or capture to a new folder.")
    try:
        text = path.read_bytes().decode()
        values = json.loads(text)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    except ValueError:
        raise damaged from None
    if not isinstance(values, dict):
        raise damaged
    values.pop(_CHECKSUM, None)
    if text != _manifest_text(values):
        raise damaged
    version = values.get("format_version")
    if version != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade.")
    try:
        return Manifest.model_validate(values)
    except ValidationError:
        raise damaged from None


def index_bytes(keys: np.ndarray, lengths: np.ndarray, shard_bounds: Sequence[int]) -> bytes:
    """Returns the contents of the index.

    Args:
        keys: Each document's key, in the store's order.
        lengths: Each document's tokens.
        shard_bounds: The number of each shard's first document, and then the number of documents.
    """
    by_key = KeyIndex.of(keys)
    arrays = {
        "keys": by_key.keys,
        "numbers": by_key.numbers,
        "token_bounds": np.concatenate([[0], np.cumsum(lengths)]),
        "shard_bounds": np.array(shard_bounds),
    }
    return save({name: np.ascontiguousarray(values, dtype=np.int64) for name, values in arrays.items()})


def begin_store(folder: Path, manifest: Manifest, index: bytes) -> None:
    """Writes the index, and then the manifest, which makes the folder a store."""
    (folder / INDEX).write_bytes(index)
    sync(folder / INDEX)
    write_whole(folder / MANIFEST, _manifest_text(manifest.model_dump(mode="json")))
    sync(folder / MANIFEST)


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"states-{shard:06}.safetensors"


def _header_crc(tensors: Mapping[str, StoredTensor], manifest: Manifest) -> int:
    """Returns the CRC of the file's header. Each document's CRC goes on from it, so it covers the header too."""
    first = min(tensors.values(), key=lambda tensor: tensor.start)
    with first.path.open("rb") as file:
        return zlib.crc32(manifest.seed + file.read(first.start))


def _crc_of(states: Tensor, header_crc: int, key: int) -> int:
    crc = zlib.crc32(key.to_bytes(8, "little", signed=True), header_crc)
    return zlib.crc32(states.contiguous().view(torch.uint8).numpy().data, crc)


class Store:
    """A store whose manifest and index have been checked. The index is mapped, and no shard is kept open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.names = self.manifest.tensors
        path = folder / INDEX
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Can't read {path}: {error.strerror}.") from None
        if digest != self.manifest.index_sha256:
            raise UserError(f"{path} is damaged. Delete it, and the same `capture` command writes it again.")
        arrays = {name: np.memmap(path, np.int64, "r", at.start, at.shape) for name, at in read_header(path).items()}
        self.index = KeyIndex(arrays["keys"], arrays["numbers"])
        self.token_bounds = arrays["token_bounds"]  # the tokens before each document, and then all
        self.shard_bounds = arrays["shard_bounds"]  # the documents before each shard, and then all

    @property
    def num_shards(self) -> int:
        return len(self.shard_bounds) - 1

    def missing_shards(self) -> list[int]:
        present = set(self.folder.iterdir())
        return [shard for shard in range(self.num_shards) if shard_path(self.folder, shard) not in present]

    def documents_of(self, shard: int) -> range:
        return range(self.shard_bounds[shard], self.shard_bounds[shard + 1])

    def tokens_of(self, documents: range) -> int:
        return int(self.token_bounds[documents.stop] - self.token_bounds[documents.start])

    def planned(self, shard: int) -> dict[str, Planned]:
        """Returns the tensors of a shard."""
        documents = self.documents_of(shard)
        shape = (self.tokens_of(documents), self.manifest.architecture["hidden_size"])
        states = Planned(getattr(torch, self.manifest.dtype), shape)
        return dict.fromkeys(self.names, states) | {_CRCS: Planned(torch.int64, (len(self.names), len(documents)))}

    def rows_of(self, shard: int, documents: range) -> Box:
        """Returns where some consecutive documents lie in each tensor of their shard."""
        first_row = self.tokens_of(range(self.shard_bounds[shard], documents.start))
        return Box((first_row, 0), (self.tokens_of(documents), self.manifest.architecture["hidden_size"]))

    def read(self, tokens: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns a document's [tokens, hidden] states by name, once they have passed their checksums."""
        key = key_of(tokens)
        (number,) = self.index.find(np.array([key])).tolist()
        shard = int(self.shard_bounds.searchsorted(number, side="right")) - 1
        tensors = self._open(shard)
        header_crc = _header_crc(tensors, self.manifest)
        rows = self.rows_of(shard, range(number, number + 1))
        crcs = tensors[_CRCS].read()[:, number - self.documents_of(shard).start].tolist()
        states = {}
        for name in names:
            states[name] = tensors[name].read(rows)
            if _crc_of(states[name], header_crc, key) != crcs[self.names.index(name)]:
                raise self._damaged(shard)
        return states

    def check_headers(self) -> None:
        """Refuses a shard that is cut short, as by an interrupted copy. It reads no states."""
        for shard in sorted(set(range(self.num_shards)).difference(self.missing_shards())):
            self._open(shard)
            note_progress()

    def _open(self, shard: int) -> dict[str, StoredTensor]:
        path = shard_path(self.folder, shard)
        try:
            tensors = read_header(path)
        except UserError:
            if path.is_file() and not os.access(path, os.R_OK):
                raise
            raise self._damaged(shard) from None
        if {name: Planned(tensor.dtype, tensor.shape) for name, tensor in tensors.items()} != self.planned(shard):
            raise self._damaged(shard)
        return tensors

    def _damaged(self, shard: int) -> UserError:
        return UserError(
            f"The stored hidden states in {shard_path(self.folder, shard)} are damaged, and nothing was learnt from "
            "them. Delete that file, and the same `capture` command writes it again."
        )


class ShardWriter:
    """Writes one shard under a temporary name, a few documents of one tensor at a time."""

    def __init__(self, store: Store, shard: int) -> None:
        self._store = store
        self._shard = shard
        self._path = shard_path(store.folder, shard)
        self._tensors = create_shard(self._path.with_suffix(PARTIAL), store.planned(shard))
        self._header_crc = _header_crc(self._tensors, store.manifest)
        self._crcs = np.zeros(self._tensors[_CRCS].shape, np.int64)

    def write(self, name: str, documents: range, keys: Sequence[int], states: Tensor) -> None:
        """`states` are [tokens, hidden] on the host, with the documents end to end."""
        store = self._store
        write_box(self._tensors[name], store.rows_of(self._shard, documents), states)
        lengths = np.diff(store.token_bounds[documents.start : documents.stop + 1]).tolist()
        first = documents.start - store.documents_of(self._shard).start
        crcs = [_crc_of(part, self._header_crc, key) for part, key in zip(states.split(lengths), keys, strict=True)]
        self._crcs[store.names.index(name), first : first + len(crcs)] = crcs

    def finish(self) -> None:
        """Gives the shard its name, once all of it is on the disk."""
        crcs = self._tensors[_CRCS]
        write_box(crcs, Box.whole(crcs.shape), torch.from_numpy(self._crcs))
        sync(crcs.path)
        crcs.path.rename(self._path)
