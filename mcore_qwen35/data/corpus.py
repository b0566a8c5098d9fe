"""A source, tokenised once into a cache and memory-mapped."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.cache import cache_root, cached
from mcore_qwen35.data.conversations import Conversation
from mcore_qwen35.data.encoding import Piece, encode_conversations, encode_text, fit
from mcore_qwen35.data.locations import Location
from mcore_qwen35.data.notes import Notes
from mcore_qwen35.data.rows import IGNORE, Text, Tokens, read_rows
from mcore_qwen35.data.tokenizer import chat_template, tokenizer_digest, tokenizer_folder
from mcore_qwen35.errors import UserError


@dataclass(frozen=True)
class Corpus:
    location: Location
    tokens: np.ndarray
    labels: np.ndarray  # unshifted
    bounds: np.ndarray  # each document's start, then the end
    is_text: bool  # text may be cut anywhere; conversations and token rows stay whole
    notes: list[str]
    digest: str  # of the tokens, labels and bounds
    first_document: int = 0  # the number in its source of the first, where this is a part of one

    @property
    def size(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def describe(self) -> str:
        sizes = f"{self.location.source.path}: {self.size:,} tokens in {len(self.bounds) - 1:,} documents"
        return "; ".join([sizes, *self.notes])


def open_corpus(run: Run, location: Location) -> Corpus:
    identity = (location.identity(), run.architecture.vocab_size, _options(run, location))
    folder = cached(cache_root(run), identity, lambda folder: _build(folder, run, location))

    def mapped(name: str, dtype: type) -> np.ndarray:
        return np.memmap(folder / f"{name}.bin", dtype=dtype, mode="r")

    info, tokens = json.loads((folder / "info.json").read_text()), mapped("tokens", np.int32)
    labels = tokens if info["is_text"] else mapped("labels", np.int32)
    return Corpus(location, tokens, labels, mapped("bounds", np.int64), info["is_text"], info["notes"], info["digest"])


def _options(run: Run, location: Location) -> list[Any]:
    """The settings that these rows' tokens depend on. A dataset is not opened to see which: it may be remote."""
    data = run.config.data
    first = None if location.kind == "dataset" else next(read_rows(location, run.architecture.vocab_size, Notes()))
    if isinstance(first, Tokens):
        return [data.seq_length, data.too_long]
    tokenizer = tokenizer_digest(tokenizer_folder(run))
    if isinstance(first, Text):
        return [tokenizer]
    template = data.chat_template and chat_template(data.chat_template, None)
    return [tokenizer, data.seq_length, data.too_long, template, data.supervised_turns, data.supervise_empty_think]


def _build(folder: Path, run: Run, location: Location) -> None:
    notes = Notes()
    rest = read_rows(location, run.architecture.vocab_size, notes)
    first = next(rest)
    rows: Any = chain([first], rest)
    if is_text := isinstance(first, Text):
        pieces = encode_text(rows, run)
    elif isinstance(first, Conversation):
        pieces = fit(encode_conversations(rows, run, notes), run.config.data, notes, keep_unsupervised=False)
    else:
        pieces = fit(rows, run.config.data, notes, keep_unsupervised=True)
    digest, supervised = _write(folder, pieces, is_text, notes)
    if not supervised:
        raise UserError("; ".join([f"{location} has no supervised token to learn from", *notes.lines()]) + ".")
    lines = ([] if is_text else [f"{supervised:,} supervised tokens"]) + notes.lines()
    (folder / "info.json").write_text(json.dumps({"is_text": is_text, "notes": lines, "digest": digest}))


def _write(folder: Path, pieces: Iterator[Piece], is_text: bool, notes: Notes) -> tuple[str, int]:
    digest, start, end, supervised = hashlib.sha256(), 0, 0, 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "labels.bin").open("wb") as labels,
        (folder / "bounds.bin").open("wb") as bounds,
    ):

        def put(file: Any, values: Any, dtype: type) -> None:
            raw = np.asarray(values, dtype=dtype).tobytes()
            file.write(raw)
            digest.update(raw)

        put(bounds, 0, np.int64)
        for row, ends_document in pieces:
            put(tokens, row.ids, np.int32)
            if not is_text:
                put(labels, row.labels, np.int32)
            end, supervised = end + len(row.ids), supervised + int((row.labels[1:] != IGNORE).sum())
            if ends_document and end == start:
                notes.add("empty rows skipped", row.where)
            elif ends_document:
                put(bounds, start := end, np.int64)
    return digest.hexdigest(), supervised
