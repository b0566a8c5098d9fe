"""Tells a file's format from its first row, and finds the parts of each row by name."""

import ast
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.config.data_section import Format, Source
from mcore_qwen35.data.readers.notes import Notes
from mcore_qwen35.errors import UserError

_Names = dict[str, tuple[str, ...]]  # for each part of a row, the usual names of its column

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
LOSS_WEIGHTS = ("loss_scale", "loss_weight", "loss_weights", "token_weights", "weight", "weights")
IMAGES: _Names = {"images": ("images", "image", "image_paths", "image_path")}
_CHAT: _Names = IMAGES | {
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_PAIR: _Names = _CHAT | {"history": ("history",), "reasoning": ("reasoning_content",)}
# The parts that each format needs, and those that it may have. The first format that fits a row is the file's.
_FORMATS: dict[Format, tuple[_Names, _Names]] = {
    "tokens": (
        {"input_ids": ("input_ids",)},
        IMAGES | {name: (name,) for name in ("labels", "attention_mask", *LOSS_MASKS, *LOSS_WEIGHTS)},
    ),
    "messages": ({"messages": ("messages", "conversations", "conversation")}, _CHAT),
    "alpaca": (
        {"prompt": ("instruction",), "response": ("output", "response")},
        _PAIR | {"input": ("input", "context")},
    ),
    "prompt_response": (
        {
            "prompt": ("prompt", "question", "query", "problem", "input"),
            "response": ("response", "completion", "output", "solution", "answer"),
        },
        _PAIR | {"input": ()},
    ),
    "text": ({"text": ("text",)}, {}),
}


def fold(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


@dataclass(frozen=True)
class Shape:
    format: Format
    required: dict[str, str]  # each part's column
    optional: _Names

    def parts(self, row: dict[str, Any], where: str) -> dict[str, Any]:
        """An optional part that is null or blank is left out."""
        by_name = {fold(name): value for name, value in row.items()} | row
        for column in self.required.values():
            if column not in by_name and fold(column) not in by_name:
                raise UserError(f"{where}: a row needs `{column}`, like the rows before it; this has {_listed(row)}.")
        parts = {part: by_name.get(column, by_name.get(fold(column))) for part, column in self.required.items()}
        for part, columns in self.optional.items():
            values = (by_name.get(column, by_name.get(fold(column))) for column in columns)
            if given := [value for value in values if not is_blank(value)]:
                parts[part] = given[0]
        return parts

    def describe(self, row: Collection[str]) -> str:
        known = {fold(name) for names in (self.required.values(), *self.optional.values()) for name in names}
        used = [name for name in row if fold(name) in known]
        unused = [name for name in row if name not in used]
        return (
            self.format
            + f" from {_listed(used)}" * (used != [self.format])
            + (f" (not {_listed(unused)})" if unused else "")
        )


def fitting_shapes(source: Source, names: Iterable[str]) -> list[Shape]:
    named, present = source.columns.model_dump(exclude_none=True), {fold(name) for name in names}
    shapes = []
    for name, (required, optional) in _FORMATS.items():
        if source.format in ("auto", name) and named.keys() <= required.keys() | optional.keys():
            taken = {fold(column) for column in named.values()}
            usual = {
                part: (named[part],) if part in named else tuple(column for column in columns if column not in taken)
                for part, columns in (required | optional).items()
            }
            found = {part: [column for column in usual[part] if fold(column) in present] for part in required}
            # A prompt that is named is the whole prompt, unless the format is Alpaca's by name too.
            guessed_alpaca = name == "alpaca" and source.format == "auto" and "prompt" in named
            if all(found.values()) and not guessed_alpaca:
                chosen = {part: columns[0] for part, columns in found.items()}
                shapes.append(Shape(name, chosen, {part: usual[part] for part in optional}))
    return shapes


def _find_shape(source: Source, row: dict[str, Any], where: str) -> Shape:
    shapes, named = fitting_shapes(source, row), source.columns.model_dump(exclude_none=True)
    if [shape.format for shape in shapes] == ["prompt_response", "text"]:
        raise UserError(
            f"{where}: the row has both `text` and a prompt with a response. "
            "Set the source's `format` to text or prompt_response."
        )
    if shapes:
        return shapes[0]
    if source.format != "auto" or named:
        asked = [f"format: {source.format}"] * (source.format != "auto") + [f"{k}: {v}" for k, v in named.items()]
        raise UserError(
            f"{where}: the row doesn't fit the source's {', '.join(asked)}; it has {_listed(row)}. "
            "Under `columns`, name text, or input_ids, or messages, or both prompt and response."
        )
    raise UserError(
        f"{where}: a row needs `text` or `input_ids`; this has {_listed(row)}. A conversation needs `messages`, "
        "`conversations`, or a prompt and a response. Give other names under the source's `columns`."
    )


def _refuse_unread_media(shape: Shape, row: dict[str, Any], where: str) -> None:
    """A column that is passed over is harmless, unless the row's text marks places for what it holds."""
    for column, value in row.items():
        kind = "image" if fold(column) in IMAGES["images"] else fold(column).removesuffix("s")
        is_unread = kind in ("video", "audio") or (kind == "image" and shape.format == "text")
        if is_unread and value and not is_blank(value):
            marked = str(shape.parts(row, where))
            if f"<{kind}>" in marked or f"<|{kind}_pad|>" in marked:
                remedy = "Write it as `messages`" if kind == "image" else "Drop the row"
                raise UserError(
                    f"{where}: the row marks a place for its `{column[:40]}`, and {shape.format} rows take no {kind}. "
                    f"{remedy}, or to read the text alone set data.images: false."
                )


class Table:
    """One file's rows, all read as its first is."""

    def __init__(self, source: Source, notes: Notes, reads_images: bool = True) -> None:
        self.source, self.notes, self.reads_images = source, notes, reads_images
        self.columns: dict[str, None] = {}  # of all rows so far, in order
        self._shape: Shape | None = None

    def parts(self, where: str, row: dict[str, Any]) -> dict[str, Any]:
        if self._shape is None:
            self._shape = _find_shape(self.source, row, where)
            if not self.reads_images:
                self._shape.optional.pop("images", None)
        parts = self._shape.parts(row, where)
        if self.reads_images:
            _refuse_unread_media(self._shape, row, where)
        if row.keys() - self.columns.keys():
            # A first row that lacks a column must not decide that the others' is passed over.
            self.columns |= dict.fromkeys(row)
            own = _find_shape(self.source, row, where)
            if own.required != self._shape.required:
                raise UserError(
                    f"{where}: the row is {own.describe(row)}, but the file's first row has only "
                    f"{_listed(self._shape.required.values())}. Mend that row, or set `format` or `columns`."
                )
        return parts

    def finish(self) -> None:
        if self._shape and (described := self._shape.describe(self.columns)) not in self.notes.read_as:
            self.notes.read_as.append(described)


def is_blank(value: Any) -> bool:
    """A data frame writes a missing value as NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def structured(value: Any) -> Any:
    """Reads a list or an object that was saved as a string: as JSON, or as Python, which pandas writes to CSV."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:10]) or "no keys"
