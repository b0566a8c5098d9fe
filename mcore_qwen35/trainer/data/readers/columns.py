"""Tells a file's format from its first row, and finds the parts of each row by name."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import Format, Source
from mcore_qwen35.trainer.data.dialects import COLUMNS, FORMATS, SPELLINGS, UNPLACED, Spellings, fold, only_value
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.values import is_blank


@dataclass(frozen=True)
class Shape:
    format: Format
    required: dict[str, str]  # each part's column
    optional: Spellings

    def parts(self, row: dict[str, Any], where: str) -> dict[str, Any]:
        """Returns the row's values by part. An optional part that is null or blank is left out."""
        by_name = {fold(name): value for name, value in row.items()} | row
        parts = {}
        for part, column in self.required.items():
            if column not in by_name and fold(column) not in by_name:
                raise UserError(f"{where}: a row needs `{column}`, like the rows before it; this has {_listed(row)}.")
            parts[part] = by_name.get(column, by_name.get(fold(column)))
        for part, columns in self.optional.items():
            given = {}
            for column in columns:
                value = by_name.get(column, by_name.get(fold(column)))
                if value is not None and not is_blank(value):
                    given[column] = value
            if given:
                # A dataset often has an image's path beside the image.
                parts[part] = next(iter(given.values())) if part == "images" else only_value(given, where)
        return parts

    @property
    def columns(self) -> set[str]:
        return {fold(name) for names in (self.required.values(), *self.optional.values()) for name in names}

    def describe(self, row: Collection[str]) -> str:
        marks = SPELLINGS["message"]["flag"] + (() if self.format == "text" else COLUMNS["verdict"])
        used = [name for name in row if fold(name) in self.columns or fold(name) in marks]
        unused = [name for name in row if name not in used]
        origin = "" if used == [self.format] else f" from {_listed(used)}"
        rest = f" (not {_listed(unused)})" if unused else ""
        return self.format + origin + rest


def fitting_shapes(source: Source, names: Iterable[str]) -> list[Shape]:
    named = source.columns.model_dump(exclude_none=True)
    present = {fold(name) for name in names}
    taken = {fold(column) for column in named.values()}
    shapes = []
    for name, (required, optional) in FORMATS.items():
        if source.format not in ("auto", name) or not named.keys() <= required.keys() | optional.keys():
            continue
        # A prompt that is named is the whole prompt, unless the format is Alpaca's by name too.
        if name == "alpaca" and source.format == "auto" and "prompt" in named:
            continue
        usual = {
            part: (named[part],) if part in named else tuple(column for column in columns if column not in taken)
            for part, columns in (required | optional).items()
        }
        found = {part: [column for column in usual[part] if fold(column) in present] for part in required}
        if all(found.values()):
            chosen = {part: columns[0] for part, columns in found.items()}
            shapes.append(Shape(name, chosen, {part: usual[part] for part in optional}))
    return shapes


def _find_shape(source: Source, row: Collection[str], where: str) -> Shape:
    shapes = fitting_shapes(source, row)
    if [shape.format for shape in shapes] == ["prompt_response", "text"]:
        raise UserError(
            f"{where}: the row has both `text` and a prompt with a response. "
            "Set the source's `format` to text or prompt_response."
        )
    if shapes:
        return shapes[0]
    asked = [f"{part}: {column}" for part, column in source.columns.model_dump(exclude_none=True).items()]
    if source.format != "auto":
        asked.insert(0, f"format: {source.format}")
    if asked:
        raise UserError(
            f"{where}: the row doesn't fit the source's {', '.join(asked)}; it has {_listed(row)}. "
            "Under `columns`, name text, or input_ids, or messages, or both prompt and response."
        )
    raise UserError(
        f"{where}: a row needs `text` or `input_ids`; this has {_listed(row)}. A conversation needs `messages`, "
        "`conversations`, or a prompt and a response. Give other names under the source's `columns`."
    )


def without_ignored(row: dict[str, Any], source: Source) -> dict[str, Any]:
    if not source.ignore_columns:
        return row
    ignored = {fold(name) for name in source.ignore_columns}
    return {name: value for name, value in row.items() if fold(name) not in ignored}


class Table:
    """One file's rows, all read as its first is."""

    def __init__(self, source: Source, notes: Notes, reads_images: bool = True) -> None:
        self.source = source
        self.notes = notes
        self.reads_images = reads_images
        self.columns: dict[str, None] = {}  # of all rows so far, in order
        self._shape: Shape | None = None
        self._accounted_for: set[str] = set()  # the columns that are read, and those that the user has chosen against

    def read(self, where: str, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the row's values by part, and the columns that its format has no place for."""
        row = without_ignored(row, self.source)
        shape = self._shape or self._begin(where, row)
        parts = shape.parts(row, where)
        if row.keys() - self.columns.keys():
            # A first row that lacks a column must not decide that the others' is passed over.
            self.columns |= dict.fromkeys(row)
            own = _find_shape(self.source, row, where)
            if own.required != shape.required:
                raise UserError(
                    f"{where}: the row is {own.describe(row)}, but the file's first row has only "
                    f"{_listed(shape.required.values())}. Mend that row, or set `format` or `columns`."
                )
        others = {name: value for name, value in row.items() if fold(name) not in self._accounted_for}
        return parts, others

    def _begin(self, where: str, row: dict[str, Any]) -> Shape:
        shape = _find_shape(self.source, row, where)
        self._shape = shape
        self._accounted_for = shape.columns
        named = self.source.columns
        if named.messages or (named.prompt and named.response):
            self._accounted_for.update(COLUMNS["messages"])
        if named.response:
            self._accounted_for.update(COLUMNS["response"], UNPLACED["better answer"])
        if named.prompt:
            self._accounted_for.update(set(COLUMNS["prompt"]) - set(COLUMNS["input"]))
        if named.reasoning:
            self._accounted_for.update(UNPLACED["reasoning"])
        if not self.reads_images:
            shape.optional.pop("images", None)
            self._accounted_for.update(COLUMNS["images"], UNPLACED["media"])
        return shape

    def finish(self) -> None:
        described = self._shape.describe(self.columns) if self._shape else None
        if described and described not in self.notes.read_as:
            self.notes.read_as.append(described)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:10]) or "no keys"
