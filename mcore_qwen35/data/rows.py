"""Reads the rows of a source, and says where a bad one is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np

from mcore_qwen35.data.chat.conversations import Conversation, read_conversation
from mcore_qwen35.data.chat.masks import MAX_WEIGHT, looks_like_a_mask
from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.images.patches import Image
from mcore_qwen35.data.images.rows import column_images
from mcore_qwen35.data.readers.arrow_records import dataset_records, parquet_records
from mcore_qwen35.data.readers.columns import LOSS_MASKS, LOSS_WEIGHTS, Table, fitting_shapes, fold, structured
from mcore_qwen35.data.readers.csv_records import csv_records
from mcore_qwen35.data.readers.json_records import json_records
from mcore_qwen35.data.readers.locations import Location
from mcore_qwen35.data.readers.notes import Notes
from mcore_qwen35.data.readers.streams import Record, checked_text, holds_nul, text_stream
from mcore_qwen35.errors import UserError

IGNORE = -100
_TEXT_BLOCK_CHARACTERS = 2**18
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Text:
    where: str
    text: str
    ends_document: bool = True  # a text file is one document, read in blocks
    begins_document: bool = True


@dataclass(frozen=True)
class Tokens:
    where: str
    ids: np.ndarray
    labels: np.ndarray
    files: tuple[ImageFile, ...] = ()
    images: tuple[Image, ...] = ()  # the same, once `place_images` has made room for them
    weights: np.ndarray | None = None  # of each label's loss, where they are not all 1

    def select(self, places: Any) -> "Tokens":
        weights = None if self.weights is None else self.weights[places]
        return replace(self, ids=self.ids[places], labels=self.labels[places], weights=weights)


@dataclass(frozen=True)
class RawRow:
    """A row whose columns have been found. Most of the work is still to do, and another process may do it."""

    where: str
    parts: dict[str, Any]
    file_number: int

    def parse(self, location: Location, vocab_size: int) -> "Tokens | Conversation":
        is_tokens = "input_ids" in self.parts
        row = token_row(self.parts, self.where, vocab_size) if is_tokens else read_conversation(self.parts, self.where)
        return beside(row, location, self.file_number) if row.files else row


Row = Text | RawRow
_Pictured = TypeVar("_Pictured", bound=Tokens | Conversation)
_KINDS = {Text: "text", Tokens: "token rows", Conversation: "conversations"}


def kind_of(row: Row) -> type:
    return Text if isinstance(row, Text) else Tokens if "input_ids" in row.parts else Conversation


def read_rows(location: Location, notes: Notes, images: bool = True) -> Iterator[Row]:
    kind, source = None, location.source
    columns, named = set[str](), [fold(name) for name in source.columns.model_dump(exclude_none=True).values()]
    for number, part in enumerate(read_parts(location, lambda names: bool(fitting_shapes(source, names)), notes)):
        table = Table(source, notes, images)
        for item in part:
            row = item if isinstance(item, Text) else _row(table.parts(*item), item[0], number)
            if kind_of(row) is Tokens and not isinstance(item, Text):
                _refuse_unread_masks(*item, named)
            if kind_of(row) is not (kind := kind or kind_of(row)):
                raise UserError(
                    f"{row.where}: this file holds {_KINDS[kind_of(row)]}, and those before it {_KINDS[kind]}. "
                    "Make them two sources."
                )
            if isinstance(row, Text) and row is not item and len(row.text) > 4 * _TEXT_BLOCK_CHARACTERS:
                yield from _text_blocks(_pieces_of(row.text), row.where)
            else:
                yield row
        table.finish()
        columns.update(table.columns)
    if kind is None:
        raise UserError(f"{location} is empty.")
    for name, column in source.columns.model_dump(exclude_none=True).items():
        if fold(column) not in map(fold, columns):
            raise UserError(f"{location}: no row has the column {column}, which columns.{name} names.")


def beside(row: _Pictured, location: Location, part: int) -> _Pictured:
    """Makes its images' relative paths begin where this one of `read_parts` is."""
    if location.kind != "dataset":
        folder = location.files[part].parent
    else:
        folder = Path(location.source.path if location.files else "")
    return replace(row, files=tuple(replace(file, beside=folder) for file in row.files))


def read_parts(
    location: Location, is_header: Callable[[list[str]], bool], notes: Notes
) -> Iterable[Iterator[Record | Text]]:
    """Yields the records of each file, or of the dataset. `is_header` tells a table's header from a title above it."""
    if location.kind == "dataset":
        return [dataset_records(location)]
    return (_read_file(path, location, is_header, notes) for path in location.files)


def _read_file(
    path: Path, location: Location, is_header: Callable[[list[str]], bool], notes: Notes
) -> Iterator[Record | Text]:
    key, source = location.key, location.source
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _TEXT_SUFFIXES + _ROW_SUFFIXES:
        raise UserError(
            f"{key}: {path} must end in one of {', '.join(_ROW_SUFFIXES)} or .txt, with or without .gz. "
            "A .bin and its .idx are named by their prefix, a pair a source."
        )
    if suffix == ".parquet":
        yield from parquet_records(path, key)
        return
    with text_stream(path, key) as file:
        if suffix in (".csv", ".tsv"):
            yield from csv_records(file, path, is_header, notes)
        elif suffix in _ROW_SUFFIXES:
            yield from json_records(file, path, a_row_a_line=suffix != ".json")
        elif source.format in ("auto", "text"):
            yield from _text_blocks(_read_text(file, path), str(path))
        else:
            raise UserError(f"{key}: {path} is plain text by its name, so its format can't be {source.format}.")


def _read_text(file: TextIO, path: Path) -> Iterator[str]:
    while more := file.read(_TEXT_BLOCK_CHARACTERS):
        if "\0" in more:
            raise holds_nul(str(path))
        yield more


def _pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + _TEXT_BLOCK_CHARACTERS] for start in range(0, len(text), _TEXT_BLOCK_CHARACTERS))


def _text_blocks(pieces: Iterable[str], where: str) -> Iterator[Text]:
    """Blocks end where a line ends and a word begins, which Qwen's tokenizers never join."""
    pending, is_first = "", True
    for more in pieces:
        pending += more
        if len(pending) >= _TEXT_BLOCK_CHARACTERS:
            cut = pending.rfind("\n", 0, -1)
            while cut >= 0 and pending[cut + 1].isspace():
                cut = pending.rfind("\n", 0, cut)
            cut = cut + 1 or max(pending.rfind(" "), 0) or len(pending) - 1
            yield Text(where, pending[:cut], ends_document=False, begins_document=is_first)
            pending, is_first = pending[cut:], False
    yield Text(where, pending, begins_document=is_first)


def _row(parts: dict[str, Any], where: str, file_number: int) -> Row:
    if "text" in parts:
        return Text(where, checked_text(parts["text"], where, "`text`"))
    return RawRow(where, parts, file_number)


def _refuse_unread_masks(where: str, columns: dict[str, Any], named: list[str]) -> None:
    """A tokenizer's own masks say nothing about the loss."""
    for name, value in columns.items():
        is_known = fold(name) in (*LOSS_MASKS, *LOSS_WEIGHTS, "attention_mask", "special_tokens_mask")
        if not is_known and looks_like_a_mask(name) and fold(name) not in named and isinstance(structured(value), list):
            raise UserError(
                f"{where}: `{name[:40]}` looks like a mask or a weight, and isn't one that is read here. "
                "Call it `loss_mask` or `loss_scale`, with a value for each of the input_ids, or drop it."
            )


def token_row(row: dict[str, Any], where: str, vocab_size: int) -> Tokens:
    ids = _integers(row, "input_ids", where)
    labels = ids if row.get("labels") is None else _integers(row, "labels", where)
    if len(labels) != len(ids):
        raise UserError(f"{where}: {len(ids)} input_ids but {len(labels)} labels. Labels are unshifted, one a token.")
    check_vocabulary(ids, vocab_size, where, "token id")
    check_vocabulary(labels[labels != IGNORE], vocab_size, where, "label")
    weights = np.ones(len(ids), np.float32)
    for column in (*LOSS_MASKS, *LOSS_WEIGHTS):
        if column in row:
            weights *= _weights(row, column, len(ids), where)
    labels = np.where(weights > 0, labels, IGNORE)
    is_weighted = (weights[labels != IGNORE] != 1).any()
    tokens = Tokens(where, ids, labels, column_images(row.get("images"), where), (), weights if is_weighted else None)
    # A row that a tokenizer padded: the padding is no part of the document.
    return tokens.select(_mask(row, "attention_mask", len(ids), where)) if "attention_mask" in row else tokens


def _weights(row: dict[str, Any], column: str, length: int, where: str) -> np.ndarray:
    values, most = structured(row[column]), 1 if column in LOSS_MASKS else MAX_WEIGHT
    if column in LOSS_WEIGHTS and not isinstance(values, list):
        values = structured(f"[{values}]")  # A table's cell is text.
        values = values * length if isinstance(values, list) and len(values) == 1 else None
    is_numbers = isinstance(values, list) and len(values) == length and set(map(type, values)) <= {bool, int, float}
    if not (is_numbers and all(0 <= value <= most for value in values)):
        raise UserError(f"{where}: `{column}` must hold a number from 0 to {most} for each of the {length} input_ids.")
    return np.array(values, dtype=np.float32)


def _mask(row: dict[str, Any], column: str, length: int, where: str) -> np.ndarray:
    mask = structured(row[column])
    if not (isinstance(mask, list) and len(mask) == length and all(flag in (0, 1) for flag in mask)):
        raise UserError(f"{where}: `{column}` must hold a 0 or a 1 for each of the {length} input_ids.")
    return np.array(mask, dtype=bool)


def _integers(row: dict[str, Any], column: str, where: str) -> np.ndarray:
    """Reads whole numbers, which a data frame may have written as 7.0."""
    values = structured(row[column])
    if isinstance(values, list) and set(map(type, values)) <= {int, float}:
        numbers = np.array(values, dtype=object if values and max(map(abs, values)) > 2**53 else np.float64)
        if numbers.dtype != object and (numbers == numbers.round()).all():
            return numbers.astype(np.int64)
    raise UserError(f"{where}: `{column}` must be a list of whole numbers; it is {repr(values)[:40]}.")


def check_vocabulary(ids: np.ndarray, vocab_size: int, where: str, what: str) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise UserError(
            f"{where}: the {what} {outside[0]} is outside the model's vocabulary, 0 to {vocab_size - 1}. "
            "Is the tokenizer the model's own?"
        )
