"""A data file, tokenised once into a cache and memory-mapped."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.rows import IGNORE, Text, Tokens, check_vocabulary, read_rows
from mcore_qwen35.data.tokenizer import end_of_document, load_tokenizer, tokenizer_digest
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.files import lock

# Part of a cache's name. Raise it when the same file would give other tokens, or the cache's files change.
CACHE_VERSION = 1
_BATCH_CHARACTERS = 2**21


@dataclass(frozen=True)
class Corpus:
    path: Path
    tokens: np.ndarray
    labels: np.ndarray  # unshifted
    bounds: np.ndarray  # each document's start, then the end
    is_text: bool  # text may be cut anywhere; token rows stay whole
    counts: dict[str, int]  # rows that were not taken as they stood, by what happened
    digest: str  # of the tokens, labels and bounds

    def describe(self) -> str:
        notes = "".join(f"; {count:,} {what}" for what, count in self.counts.items())
        return f"{self.path}: {len(self.tokens):,} tokens in {len(self.bounds) - 1:,} documents{notes}"


def open_corpus(run: Run, key: str, path: Path) -> Corpus:
    """The first rank to come builds the cache, and the others wait for it."""
    rows = read_rows(path, key, run.architecture.vocab_size)
    if not path.exists():
        raise UserError(f"{key}: {path} does not exist.")
    if (first := next(rows, None)) is None:
        raise UserError(f"{key}: {path} is empty.")
    data, stat, is_text = run.config.data, path.stat(), isinstance(first, Text)
    tokenizer_folder = run.tokenizer_folder() if is_text else None
    options = tokenizer_digest(tokenizer_folder) if is_text else (data.seq_length, data.too_long)
    identity = (
        CACHE_VERSION,
        str(path.resolve()),
        stat.st_size,
        stat.st_mtime_ns,
        stat.st_ctime_ns,
        run.architecture.vocab_size,
        options,
    )
    folder = (data.cache_dir or run.output_dir / "cache") / hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
    if not folder.exists():
        counts: Counter[str] = Counter()
        every_row: Any = chain([first], rows)
        pieces = _tokenise(every_row, tokenizer_folder, run) if is_text else _fit(every_row, run, counts)
        try:
            _build(folder, pieces, is_text, counts, f"{key}: {path}")
        except OSError as error:
            raise UserError(f"Can't write the data cache in {folder.parent}: {error.strerror}.") from None

    def mapped(name: str, dtype: type) -> np.ndarray:
        return np.memmap(folder / f"{name}.bin", dtype=dtype, mode="r")

    info, tokens = json.loads((folder / "info.json").read_text()), mapped("tokens", np.int32)
    labels = tokens if is_text else mapped("labels", np.int32)
    return Corpus(path, tokens, labels, mapped("bounds", np.int64), is_text, info["counts"], info["digest"])


_Piece = tuple[Tokens, bool]  # and whether it ends its document


def _tokenise(rows: Iterator[Text], folder: Path | None, run: Run) -> Iterator[_Piece]:
    tokenizer = load_tokenizer(folder)
    ending, continued = end_of_document(tokenizer), False
    for batch in _batches(rows):
        encoded = tokenizer(
            [row.text for row in batch], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        for row, ids in zip(batch, encoded["input_ids"], strict=True):
            if not (continued or row.text.strip()):
                ids = []
            elif row.ends_document:
                ids = ids + ending
            tokens, continued = np.array(ids, dtype=np.int64), not row.ends_document
            check_vocabulary(tokens, run.architecture.vocab_size, row.where, "token id")
            yield Tokens(row.where, tokens, tokens), row.ends_document


def _batches(rows: Iterator[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.text) + 100
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _fit(rows: Iterator[Tokens], run: Run, counts: Counter[str]) -> Iterator[_Piece]:
    limit, too_long = run.config.data.seq_length, run.config.data.too_long
    for row in rows:
        if len(row.ids) > limit:
            if too_long == "error":
                raise UserError(
                    f"{row.where}: {len(row.ids)} tokens are more than data.seq_length ({limit}). "
                    "Raise that, or set data.too_long to truncate or drop."
                )
            counts[f"rows past {limit} tokens {'dropped' if too_long == 'drop' else 'truncated'}"] += 1
            if too_long == "drop":
                continue
        if len(row.ids) and (row.labels[1:limit] == IGNORE).all():
            counts["rows with nothing supervised"] += 1
        yield Tokens(row.where, row.ids[:limit], row.labels[:limit]), True


def _build(folder: Path, pieces: Iterator[_Piece], is_text: bool, counts: Counter[str], name: str) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as guard:
        lock(guard, wait=True)
        if folder.exists():
            return
        partial = folder.with_suffix(".partial")
        partial.mkdir(exist_ok=True)
        try:
            digest, supervised = _write(partial, pieces, is_text, counts)
            if not supervised:
                why = "".join(f" ({count:,} {what})" for what, count in counts.items())
                raise UserError(f"{name} has no supervised token to learn from{why}.")
            (partial / "info.json").write_text(json.dumps({"counts": counts, "digest": digest}))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write(folder: Path, pieces: Iterator[_Piece], is_text: bool, counts: Counter[str]) -> tuple[str, int]:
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
                counts["empty rows skipped"] += 1
            elif ends_document:
                put(bounds, start := end, np.int64)
    return digest.hexdigest(), supervised
