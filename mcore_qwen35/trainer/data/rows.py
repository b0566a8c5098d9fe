"""Reads the rows of a source, and says where a bad one is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO, TypeVar

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.data.chat.conversations import Conversation, read_conversation
from mcore_qwen35.trainer.data.dialects import fold
from mcore_qwen35.trainer.data.other_columns import (
    refuse_marked_media,
    refuse_unplaced,
    refuse_unread_answer,
    refuse_unread_targets,
    row_weight,
    without_class_labels,
)
from mcore_qwen35.trainer.data.readers.arrow_records import dataset_records, parquet_records
from mcore_qwen35.trainer.data.readers.columns import Table, fitting_shapes
from mcore_qwen35.trainer.data.readers.csv_records import csv_records
from mcore_qwen35.trainer.data.readers.json_records import json_records
from mcore_qwen35.trainer.data.readers.locations import Location
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.readers.streams import Record, checked_text, holds_nul, text_stream
from mcore_qwen35.trainer.data.token_rows import Tokens, read_documents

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
class RawRow:
    """A row whose columns have been found. Most of the work is still to do, and another process may do it."""

    where: str
    parts: dict[str, Any]  # by meaning
    other_columns: dict[str, Any]  # those that its format has no place for
    file_number: int

    def documents(self, location: Location, vocab_size: int) -> list[Tokens]:
        refuse_unread_targets(self.other_columns, self.parts, self.where)
        weight = row_weight(self.other_columns, self.where)
        documents = read_documents(self.parts, self.where, vocab_size, weight)
        return [beside(document, location, self.file_number) for document in documents]

    def conversation(self, location: Location) -> Conversation:
        row = read_conversation(self.parts, self.where)
        if self.other_columns:
            others = without_class_labels(self.other_columns, row)
            row = replace(row, weight=row_weight(others, self.where))
            refuse_unplaced(others, row, is_exchange="messages" not in self.parts)
        return beside(row, location, self.file_number)


Row = Text | RawRow
_WithImages = TypeVar("_WithImages", bound=Tokens | Conversation)
_KINDS = {Text: "text", Tokens: "token rows", Conversation: "conversations"}


def kind_of(row: Row) -> type:
    """Returns `Text`, `Tokens` or `Conversation`."""
    if isinstance(row, Text):
        return Text
    return Tokens if "input_ids" in row.parts else Conversation


def read_rows(location: Location, notes: Notes, data: DataSection) -> Iterator[Row]:
    """Yields the source's rows, which must all be of one kind. A very long text is yielded in blocks."""
    source = location.source
    kind = None
    columns: set[str] = set()

    def is_header(names: list[str]) -> bool:
        return bool(fitting_shapes(source, names))

    # By default the tools' schemas decide about null arguments, so the reader leaves them in.
    parts = read_parts(location, is_header, notes, keeps_null_arguments=data.drop_null_arguments is None)
    for number, part in enumerate(parts):
        table = Table(source, notes, reads_images=data.images is not False)
        for item in part:
            row = item if isinstance(item, Text) else _row(table, item, number)
            kind = kind or kind_of(row)
            if kind_of(row) is not kind:
                raise UserError(
                    f"{row.where}: this file holds {_KINDS[kind_of(row)]}, and those before it {_KINDS[kind]}. "
                    "Make them two sources."
                )
            is_block = isinstance(item, Text)  # of a plain text file
            if isinstance(row, Text) and not is_block and len(row.text) > 4 * _TEXT_BLOCK_CHARACTERS:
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


def beside(row: _WithImages, location: Location, part: int) -> _WithImages:
    """Makes the row's image paths relative to its file, which is number `part` of those that `read_parts` yields."""
    if not row.files:
        return row
    if location.kind != "dataset":
        folder = location.files[part].parent
    else:
        folder = Path(location.source.path if location.files else "")
    return replace(row, files=tuple(replace(file, beside=folder) for file in row.files))


def read_parts(
    location: Location, is_header: Callable[[list[str]], bool], notes: Notes, keeps_null_arguments: bool = False
) -> Iterable[Iterator[Record | Text]]:
    """Yields the records of each file, or of the dataset. `is_header` tells a table's header from a title above it."""
    if location.kind == "dataset":
        return [dataset_records(location, keeps_null_arguments)]
    return (_read_file(path, location, is_header, notes, keeps_null_arguments) for path in location.files)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_plain_text(location: Location) -> bool:
    """Returns whether the source has no rows or columns, and so can be read in only one way."""
    return location.kind == "files" and all(_suffix(path) in _TEXT_SUFFIXES for path in location.files)


def _read_file(
    path: Path, location: Location, is_header: Callable[[list[str]], bool], notes: Notes, keeps_null_arguments: bool
) -> Iterator[Record | Text]:
    key = location.key
    source = location.source
    suffix = _suffix(path)
    if suffix not in _TEXT_SUFFIXES + _ROW_SUFFIXES:
        raise UserError(
            f"{key}: {path} must end in one of {', '.join(_ROW_SUFFIXES)} or .txt, with or without .gz. "
            "A .bin and its .idx are named by their prefix, a pair a source."
        )
    if suffix == ".parquet":
        yield from parquet_records(path, key, keeps_null_arguments)
        return
    with text_stream(path, key) as file:
        if suffix in (".csv", ".tsv"):
            yield from csv_records(file, path, is_header, notes)
        elif suffix in _ROW_SUFFIXES:
            yield from json_records(file, path)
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
    """Regroups one document's pieces into blocks that can be tokenised apart."""
    pending = ""
    is_first = True
    for more in pieces:
        pending += more
        if len(pending) >= _TEXT_BLOCK_CHARACTERS:
            cut = _block_end(pending)
            yield Text(where, pending[:cut], ends_document=False, begins_document=is_first)
            pending = pending[cut:]
            is_first = False
    yield Text(where, pending, begins_document=is_first)


def _block_end(text: str) -> int:
    """Returns the last place where a line ends and a word begins, which Qwen's tokenizers never merge across.

    Failing that, it is before the last space, or else before the last character.
    """
    newline = text.rfind("\n", 0, -1)
    while newline >= 0 and text[newline + 1].isspace():
        newline = text.rfind("\n", 0, newline)
    if newline >= 0:
        return newline + 1
    space = text.rfind(" ")
    return space if space > 0 else len(text) - 1


def _row(table: Table, record: Record, file_number: int) -> Row:
    where, columns = record
    parts, others = table.read(where, columns)
    if "text" not in parts:
        return RawRow(where, parts, others, file_number)
    text = checked_text(parts["text"], where, "`text`")
    refuse_marked_media(others, text, where)
    if table.source.format == "auto" and not table.source.columns.text:
        refuse_unread_answer(others, text, where)
    weight = row_weight(others, where, has_verdict=False)
    if weight not in (0, 1):
        raise UserError(
            f"{where}: the row has the weight {weight}, and text is learnt whole or not at all. Weigh whole sources "
            "instead, or write token rows. If the column means something else, list it in `ignore_columns`."
        )
    return Text(where, text if weight else "")
