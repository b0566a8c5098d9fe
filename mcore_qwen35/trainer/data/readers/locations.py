"""Finds what a source's `path` names, without reading it."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import Source

HUB = "hf://"
_DATASET_MARKS = ("state.json", "dataset_dict.json", "README.md")


class AbsentError(UserError):
    """This machine has nothing at the path."""


@dataclass(frozen=True)
class Location:
    key: str  # data.train or data.valid
    source: Source
    kind: Literal["files", "indexed", "dataset"]
    files: list[Path]  # of an indexed source, the .bin and the .idx

    def __str__(self) -> str:
        return f"{self.key}: {self.source.path}"

    def identity(self) -> list[Any]:
        """Returns a value that changes when a file, or the way in which it is read, does."""
        stamps = [
            (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path in self.files
            for stat in [path.stat()]
        ]
        reading = self.source.model_dump(exclude={"path", "weight", "name"})
        if not self.source.ignore_columns:  # Caches that earlier releases made are named without the key.
            del reading["ignore_columns"]
        return [stamps or self.source.path, reading, self.split if self.kind == "dataset" else None]

    @property
    def split(self) -> str:
        """Chooses a dataset's split. Validation never falls back on `train`, nor on `test`."""
        return self.source.split or ("train" if self.key == "data.train" else "validation")


def locate(key: str, source: Source) -> Location:
    location = Location(key, source, *_find(key, source.path))
    if location.kind != "dataset" and (source.subset or source.split):
        raise UserError(
            f"{location} is no Hugging Face dataset, so it has no `subset` or `split`. "
            "To hold out a share of it, set data.split."
        )
    names_columns = source.columns.model_dump(exclude_none=True) or source.ignore_columns
    if location.kind == "indexed" and (source.format != "auto" or names_columns):
        raise UserError(f"{location} holds only tokens, so it has no `format` or `columns`.")
    return location


def _find(key: str, name: str) -> tuple[Literal["files", "indexed", "dataset"], list[Path]]:
    if name.startswith(HUB):
        return "dataset", []
    path = Path(name)
    prefix = name[:-4] if path.suffix in (".bin", ".idx") else name
    pair = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    if (prefix != name or not path.is_file()) and any(file.is_file() for file in pair):
        if absent := [file for file in pair if not file.is_file()]:
            raise AbsentError(f"{key}: {absent[0]} does not exist")
        return "indexed", pair
    if path.is_dir():
        if not any((path / mark).is_file() for mark in _DATASET_MARKS):
            raise UserError(f"{key}: {path} is a folder. Name its files with a pattern, such as {path / '*.jsonl'}.")
        return "dataset", sorted(
            file
            for file in path.rglob("*")
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
    if path.exists():
        return "files", [path]
    matches = [Path(match) for match in sorted(glob.glob(name, recursive=True))]  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return "files", files
    raise AbsentError(f"{key}: {name} {'matches no file' if glob.escape(name) != name else 'does not exist'}")
