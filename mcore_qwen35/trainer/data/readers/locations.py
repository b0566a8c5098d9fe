"""Finds what a source's `path` names, without reading it."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import Source

HUB = "hf://"
_DATASET_MARKS = ("state.json", "dataset_dict.json", "README.md")

SourceKind = Literal["files", "indexed", "dataset"]


class AbsentError(UserError):
    """This machine has nothing at the path."""


@dataclass(frozen=True)
class Location:
    key: str  # data.train or data.valid
    source: Source
    kind: SourceKind
    files: list[Path]  # of an indexed source, the .bin and the .idx

    def __str__(self) -> str:
        return f"{self.key}: {self.source.path}"

    def identity(self) -> list[Any]:
        """Returns a value that changes when a file, or the way in which it is read, does. Caches are named for it."""
        stamps = []
        for path in self.files:
            stat = path.stat()
            stamps.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        reading = self.source.model_dump(exclude={"path", "weight", "name"})
        if not self.source.ignore_columns:  # Caches that earlier releases made are named without the key.
            del reading["ignore_columns"]
        return [stamps or self.source.path, reading, self.split if self.kind == "dataset" else None]

    @property
    def split(self) -> str:
        """Chooses a dataset's split. Validation never falls back on `train`, nor on `test`."""
        return self.source.split or ("train" if self.key == "data.train" else "validation")


def locate(key: str, source: Source) -> Location:
    """Finds the source's files. `key` is the config key that lists it, for messages."""
    kind, files = _find(key, source.path)
    location = Location(key, source, kind, files)
    if location.kind != "dataset" and (source.subset or source.split):
        raise UserError(
            f"{location} is no Hugging Face dataset, so it has no `subset` or `split`. "
            "To hold out a share of it, set data.split."
        )
    names_columns = source.columns.model_dump(exclude_none=True) or source.ignore_columns
    if location.kind == "indexed" and (source.format != "auto" or names_columns):
        raise UserError(f"{location} holds only tokens, so it has no `format` or `columns`.")
    return location


def indexed_files(prefix: str) -> list[Path]:
    """Returns the .bin and the .idx of a Megatron dataset."""
    return [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]


def _find(key: str, name: str) -> tuple[SourceKind, list[Path]]:
    if name.startswith(HUB):
        return "dataset", []
    path = Path(name)
    has_indexed_suffix = path.suffix in (".bin", ".idx")
    pair = indexed_files(name[: -len(".bin")] if has_indexed_suffix else name)
    if (has_indexed_suffix or not path.is_file()) and any(file.is_file() for file in pair):
        for file in pair:
            if not file.is_file():
                raise AbsentError(f"{key}: {file} does not exist")
        return "indexed", pair
    if path.is_dir():
        if not any((path / mark).is_file() for mark in _DATASET_MARKS):
            raise UserError(f"{key}: {path} is a folder. Name its files with a pattern, such as {path / '*.jsonl'}.")
        return "dataset", _visible_files(path)
    if path.exists():
        return "files", [path]
    matches = [Path(match) for match in sorted(glob.glob(name, recursive=True))]  # noqa: PTH207
    files = [match for match in matches if match.is_file()]
    if files:
        return "files", files
    is_pattern = glob.escape(name) != name
    raise AbsentError(f"{key}: {name} {'matches no file' if is_pattern else 'does not exist'}")


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            files.append(path)
    return sorted(files)
