"""Rows that are tokenised already."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import MAX_WEIGHT
from mcore_qwen35.trainer.data.dialects import COLUMNS
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.patches import Image
from mcore_qwen35.trainer.data.images.rows import column_images
from mcore_qwen35.trainer.data.values import as_bool, brief, structured

IGNORE = -100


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


def read_documents(parts: dict[str, Any], where: str, vocab_size: int, row_weight: float = 1.0) -> list[Tokens]:
    """Returns the row's documents, of which a packed row has several. Padding is left out."""
    row = _whole_row(parts, where, vocab_size, row_weight)
    length = len(row.ids)
    # Packers number their documents in the attention mask.
    attention = _per_token(parts, "attention_mask", length, where) if "attention_mask" in parts else np.ones(length)
    kept = np.flatnonzero(attention)
    starts = _document_starts(parts, attention, kept, where)
    row = row.select(kept)
    if not starts:
        return [row]
    if row.files:
        raise UserError(f"{where}: the row packs several documents and has images. Give each document a row.")
    documents = [row.select(slice(start, end)) for start, end in pairwise([0, *starts, len(kept)])]
    # A document of one token has no target. Padding whose positions are all 0 reads as many of those.
    return [document for document in documents if len(document.ids) > 1]


def _whole_row(parts: dict[str, Any], where: str, vocab_size: int, row_weight: float) -> Tokens:
    ids = _integers(parts, "input_ids", where)
    labels = ids if parts.get("labels") is None else _integers(parts, "labels", where)
    if len(labels) != len(ids):
        raise UserError(f"{where}: {len(ids)} input_ids but {len(labels)} labels. Labels are unshifted, one a token.")
    check_vocabulary(ids, vocab_size, where, "token id")
    check_vocabulary(labels[labels != IGNORE], vocab_size, where, "label")
    weights = np.full(len(ids), row_weight, np.float32)
    for column in (*COLUMNS["token mask"], *COLUMNS["token weights"]):
        if column in parts:
            weights *= _weights(parts, column, len(ids), where)
    labels = np.where(weights > 0, labels, IGNORE)
    is_weighted = (weights[labels != IGNORE] != 1).any()
    files = column_images(parts.get("images"), where)
    return Tokens(where, ids, labels, files, weights=weights if is_weighted else None)


def _document_starts(parts: dict[str, Any], attention: np.ndarray, kept: np.ndarray, where: str) -> list[int]:
    """Returns where each document after the first begins, among the tokens that are `kept`."""
    length = len(attention)
    found: dict[str, np.ndarray] = {}
    if attention.max(initial=0) > 1:
        found["attention_mask"] = _changes(attention[kept])
    if "position_ids" in parts:
        found["position_ids"] = _restarts(_per_token(parts, "position_ids", length, where)[kept], where)
    for column in COLUMNS["document ids"]:
        if column in parts:
            found[column] = _changes(_per_token(parts, column, length, where)[kept])
    for column in (*COLUMNS["document lengths"], *COLUMNS["document starts"]):
        if column in parts:
            found[column] = _listed_starts(parts, column, length, kept, where)
    starts = {column: sorted(set(places.tolist()) - {0, len(kept)}) for column, places in found.items()}
    first = next(iter(starts), "")
    for column in starts:
        if starts[column] != starts[first]:
            raise UserError(f"{where}: `{first}` and `{column}` disagree on where the row's documents begin.")
    return starts.get(first, [])


def _changes(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(values)) + 1


def _restarts(positions: np.ndarray, where: str) -> np.ndarray:
    starts = np.flatnonzero(np.diff(positions) != 1) + 1
    if not np.isin(positions[starts], [0, *positions[:1]]).all():
        raise UserError(f"{where}: `position_ids` must rise by 1, and start again at 0 where a document begins.")
    return starts


def _listed_starts(parts: dict[str, Any], column: str, length: int, kept: np.ndarray, where: str) -> np.ndarray:
    values = _integers(parts, column, where)
    are_lengths = column in COLUMNS["document lengths"]
    edges = np.cumsum([0, *values]) if are_lengths else values
    last = edges.max(initial=0)
    fits = last in (length, len(kept)) if are_lengths else last <= length
    if not fits or (np.diff(edges, prepend=0) < 0).any():
        raise UserError(f"{where}: `{column}` is {brief(values.tolist())}, which doesn't fit the {length} input_ids.")
    leaves_padding_out = last == len(kept)
    return edges if leaves_padding_out else kept.searchsorted(edges)


def _weights(parts: dict[str, Any], column: str, length: int, where: str) -> np.ndarray:
    values = structured(parts[column])
    most = 1 if column in COLUMNS["token mask"] else MAX_WEIGHT
    if not isinstance(values, list):
        # One value stands for all of the row's tokens. A table's cell is text.
        word = as_bool(values)
        single = structured(f"[{values}]") if word is None else [word]
        values = single * length if isinstance(single, list) and len(single) == 1 else None
    is_numbers = isinstance(values, list) and len(values) == length and set(map(type, values)) <= {bool, int, float}
    if not (is_numbers and all(0 <= value <= most for value in values)):
        raise UserError(f"{where}: `{column}` must hold a number from 0 to {most} for each of the {length} input_ids.")
    return np.array(values, dtype=np.float32)


def _per_token(parts: dict[str, Any], column: str, length: int, where: str) -> np.ndarray:
    values = _integers(parts, column, where, types=(int, float, bool))
    if len(values) != length:
        raise UserError(f"{where}: `{column}` must hold a number for each of the {length} input_ids.")
    return values


def _integers(parts: dict[str, Any], column: str, where: str, types: tuple[type, ...] = (int, float)) -> np.ndarray:
    """Reads whole numbers, which a data frame may have written as 7.0."""
    values = structured(parts[column])
    is_numbers = isinstance(values, list) and set(map(type, values)) <= set(types)
    if is_numbers and max(map(abs, values), default=0) <= 2**53:
        numbers = np.array(values, dtype=np.float64)
        if (numbers == numbers.round()).all():
            return numbers.astype(np.int64)
    raise UserError(f"{where}: `{column}` must be a list of whole numbers; it is {brief(values)}.")


def check_vocabulary(ids: np.ndarray, vocab_size: int, where: str, what: str) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise UserError(
            f"{where}: the {what} {outside[0]} is outside the model's vocabulary, 0 to {vocab_size - 1}. "
            "Is the tokenizer the model's own?"
        )
