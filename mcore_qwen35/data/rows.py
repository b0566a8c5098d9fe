"""Reads the rows of a data file, and says where a bad one is."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mcore_qwen35.config.text_files import not_unicode, open_text
from mcore_qwen35.errors import UserError

IGNORE = -100
MAX_ROW_CHARACTERS = 64 * 2**20
_TEXT_BLOCK_CHARACTERS = 2**18
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Text:
    where: str
    text: str
    ends_document: bool = True  # a text file is one document, read in blocks


@dataclass(frozen=True)
class Tokens:
    where: str
    ids: np.ndarray
    labels: np.ndarray


def read_rows(path: Path, key: str, vocab_size: int) -> Iterator[Text | Tokens]:
    if path.suffix.lower() not in _TEXT_SUFFIXES + _ROW_SUFFIXES:
        raise UserError(f"{key}: {path} is neither .txt nor .jsonl, and other formats are not supported yet.")
    with open_text(path, key) as file:
        try:
            if path.suffix.lower() in _TEXT_SUFFIXES:
                yield from _text_blocks(file, path, key)
            else:
                yield from _json_rows(file, path, vocab_size)
        except UnicodeError:
            raise not_unicode(path, key) from None


def _text_blocks(file: TextIO, path: Path, key: str) -> Iterator[Text]:
    """Blocks end where a line ends and a word begins, which Qwen's tokenizers never join."""
    pending = ""
    while more := file.read(_TEXT_BLOCK_CHARACTERS):
        if "\0" in more:
            raise not_unicode(path, key)
        pending += more
        if len(pending) >= _TEXT_BLOCK_CHARACTERS:
            cut = pending.rfind("\n", 0, -1)
            while cut >= 0 and pending[cut + 1].isspace():
                cut = pending.rfind("\n", 0, cut)
            cut = cut + 1 or max(pending.rfind(" "), 0) or len(pending) - 1
            yield Text(str(path), pending[:cut], ends_document=False)
            pending = pending[cut:]
    yield Text(str(path), pending)


def _json_rows(file: TextIO, path: Path, vocab_size: int) -> Iterator[Text | Tokens]:
    column = None
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        where = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS // 2**20} Mi characters."
            )
        # Files that were joined with cat keep their byte order marks.
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", str(error))
            raise UserError(f"{where}: not valid JSON ({reason}). Each line must hold one whole object.") from None
        if not isinstance(row, dict):
            raise UserError(f"{where}: each line must hold one JSON object, and this holds a {type(row).__name__}.")
        column = column or next((name for name in ("input_ids", "text") if name in row), None)
        if column not in row:
            wanted = f"`{column}`, like the rows before it" if column else "`text` or `input_ids`"
            raise UserError(f"{where}: a row needs {wanted}; this has {', '.join(list(row)[:10]) or 'no keys'}.")
        yield _text_row(row["text"], where) if column == "text" else _token_row(row, where, vocab_size)


def _text_row(text: Any, where: str) -> Text:
    if not isinstance(text, str):
        raise UserError(f"{where}: `text` must be a string; it is {repr(text)[:40]}.")
    try:
        text.encode()
    except UnicodeError:
        raise UserError(f"{where}: `text` holds half of a surrogate pair, which is no character.") from None
    return Text(where, text)


def _token_row(row: dict[str, Any], where: str, vocab_size: int) -> Tokens:
    ids = _integers(row, "input_ids", where)
    labels = ids if row.get("labels") is None else _integers(row, "labels", where)
    if len(labels) != len(ids):
        raise UserError(f"{where}: {len(ids)} input_ids but {len(labels)} labels. Labels are unshifted, one a token.")
    check_vocabulary(ids, vocab_size, where, "token id")
    check_vocabulary(labels[labels != IGNORE], vocab_size, where, "label")
    if row.get("attention_mask") is not None:
        # A row that a tokenizer padded: the padding is no part of the document.
        mask = _integers(row, "attention_mask", where)
        if len(mask) != len(ids) or not np.isin(mask, (0, 1)).all():
            raise UserError(f"{where}: `attention_mask` must hold a 0 or a 1 for each of the {len(ids)} input_ids.")
        ids, labels = ids[mask == 1], labels[mask == 1]
    return Tokens(where, ids, labels)


def _integers(row: dict[str, Any], column: str, where: str) -> np.ndarray:
    """Whole numbers, which a data frame may have written as 7.0."""
    values = row[column]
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
