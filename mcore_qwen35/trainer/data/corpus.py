"""A source, tokenised once into a cache and memory-mapped."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.vision import image_token_id
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.cache import cache_root, cached, folder_for
from mcore_qwen35.trainer.data.chat.conversations import Conversation
from mcore_qwen35.trainer.data.chat.tokenizer import chat_template, tokenizer_digest
from mcore_qwen35.trainer.data.checksums import SIZES, Checker, why_damaged
from mcore_qwen35.trainer.data.encoding import Encoder, Piece
from mcore_qwen35.trainer.data.images.patches import Processor
from mcore_qwen35.trainer.data.images.rows import counted
from mcore_qwen35.trainer.data.images.table import PLACES, RECORDS, ImageTable, write_image
from mcore_qwen35.trainer.data.provenance import ROWS, Provenance, write_row
from mcore_qwen35.trainer.data.readers.locations import Location
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.rows import Row, Text, is_plain_text, kind_of, read_rows
from mcore_qwen35.trainer.data.token_rows import IGNORE, Tokens
from mcore_qwen35.trainer.data.truncation import Overflow
from mcore_qwen35.trainer.data.workers import map_batches
from mcore_qwen35.weights.sources.image_processor import processor_files

# Part of the name of a cache of anything but plain text. Raise it when the same file would give other tokens.
_READING = 3
EARLIER_READINGS = (2, 1)
_EARLIER = "as an earlier release read it, since this run began so (a new output.dir would read it as today's does)"
_UNCHECKED = "its cache, {}, is from a release that wrote no checksums"


@dataclass(frozen=True)
class Corpus:
    location: Location
    tokens: np.ndarray
    labels: np.ndarray  # unshifted
    bounds: np.ndarray  # each document's start, then the end
    is_text: bool  # text may be cut anywhere; conversations and token rows stay whole
    notes: list[str]
    digest: str  # of the tokens, labels, bounds and images
    provenance: Provenance
    first_document: int = 0  # the number in its source of the first, where this is a part of one
    images: ImageTable | None = None
    weights: np.ndarray | None = None  # of each label's loss, if any row has them; 0 stands for none
    checkers: tuple[Checker, ...] = ()

    def check(self, start: int, end: int) -> None:
        """Call it before these tokens, their labels or their weights are used."""
        for check in self.checkers:
            check(start, end)

    @property
    def size(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def describe(self) -> str:
        sizes = f"{self.location.source.path}: {self.size:,} tokens in {len(self.bounds) - 1:,} documents"
        return "; ".join([sizes, *self.notes])


def open_corpus(run: Run, location: Location, earlier_readings: Sequence[int] = (), workers: int = 1) -> Corpus:
    """Opens the source's cache, and builds it if there is none.

    Args:
        run: Gives the tokenizer and the settings.
        location: The source.
        earlier_readings: A cache from the first of these that has one serves. Only a resumed run wants that.
        workers: How many processes tokenise.
    """
    root = cache_root(run)
    # The cache's name tells the kind of row, so a source that is cached is never opened.
    kinds = [Conversation] if location.kind == "dataset" else [Text, Tokens, Conversation]
    options = {kind: _options(run, kind) for kind in kinds}
    current = {kind: _identity(run, location, kind, options[kind], _READING) for kind in kinds}
    earlier = [_identity(run, location, kind, options[kind], reading) for reading in earlier_readings for kind in kinds]
    identity = next((held for held in (*earlier, *current.values()) if folder_for(root, held).exists()), None)
    identity = identity or current[_kind_of_rows(run, location)]
    is_earlier = identity not in current.values()
    folder = cached(root, identity, lambda folder: _build(folder, run, location, workers), location.files, _why_damaged)
    info = json.loads((folder / "info.json").read_text())
    tokens, bounds = _mapped(folder / "tokens.bin", np.int32), _mapped(folder / "bounds.bin", np.int64)
    labels = None if info["is_text"] else _mapped(folder / "labels.bin", np.int32)
    weights = _mapped(folder / "weights.bin", np.float32) if info.get("is_weighted") else None
    rows = _mapped(folder / ROWS, np.int64).reshape(-1, 2) if "files" in info else None
    return Corpus(
        location,
        tokens,
        tokens if labels is None else labels,
        bounds,
        info["is_text"],
        info["notes"] + [_EARLIER] * is_earlier + [_UNCHECKED.format(folder)] * (not (folder / SIZES).exists()),
        info["digest"],
        Provenance(location.source.path, bounds, info.get("files", []), rows),
        images=ImageTable(folder, Processor(run, f"{location} has images")) if info.get("images") else None,
        weights=weights,
        checkers=tuple(Checker(values) for values in (tokens, labels, weights) if values is not None),
    )


def _identity(run: Run, location: Location, kind: type, options: list[Any], reading: int) -> tuple[Any, ...]:
    """Returns what a cache is named for. Earlier releases' caches are found by it, so it is part of the format."""
    identity = (location.identity(), run.architecture.vocab_size, options)
    is_table = any({".csv", ".tsv"} & set(map(str.lower, path.suffixes)) for path in location.files)
    is_unchanged_text = is_plain_text(location) or (reading == 2 and kind is Text and not is_table)
    if reading == 1 or is_unchanged_text:
        return identity
    return (*identity, reading, run.config.data.drop_null_arguments)


def _mapped(path: Path, dtype: type) -> "np.memmap[Any, Any]":
    return np.memmap(path, dtype=dtype, mode="r")


def _why_damaged(folder: Path) -> str | None:
    """Where a cache has no checksums, its files can still be held against each other."""
    try:
        if damage := why_damaged(folder):
            return damage
        is_text = json.loads((folder / "info.json").read_bytes())["is_text"]
        size = _mapped(folder / "bounds.bin", np.int64)[-1]
        names = ("tokens.bin", "labels.bin")[: 1 if is_text else 2]
        return next((f"{name} is cut short" for name in names if len(_mapped(folder / name, np.int32)) != size), None)
    except (FileNotFoundError, ValueError, KeyError):
        return "one of its files is missing or cut short"


def _kind_of_rows(run: Run, location: Location) -> type:
    """A dataset is not opened to see, since it may be remote. It is taken for the kind that most settings bear on."""
    return Conversation if location.kind == "dataset" else kind_of(next(_rows(run, location, Notes())))


def _options(run: Run, kind: type) -> list[Any]:
    """Returns the settings that such rows' tokens depend on."""
    data = run.config.data
    if kind is Text:
        return [tokenizer_digest(run.tokenizer_folder())]
    options: list[Any] = [data.seq_length, data.too_long, data.images is False, data.image_dir, data.image_max_pixels]
    if (placeholder := image_token_id(run.source.config)) is not None:
        options += [
            placeholder,
            run.source.config["vision_config"],
            processor_files(run.source.folder, run.tokenizer_folder()),
        ]
    if kind is Tokens:
        return options
    template = data.chat_template and chat_template(data.chat_template, None)
    return [
        tokenizer_digest(run.tokenizer_folder()),
        *options,
        template,
        data.supervised_turns,
        data.supervise_empty_think,
    ]


def _rows(run: Run, location: Location, notes: Notes) -> Iterator[Row]:
    return read_rows(location, notes, run.config.data)


def _build(folder: Path, run: Run, location: Location, workers: int) -> None:
    # The reader runs ahead by a number of batches that depends on the workers, so its notes are kept apart.
    notes, encoding_notes = Notes(), Notes()
    overflow = Overflow()
    rest = _rows(run, location, notes)
    first = next(rest)
    is_text = isinstance(first, Text)

    def pieces() -> Iterator[Piece]:
        for encoded in map_batches(Encoder(run, location, kind_of(first)), chain([first], rest), workers):
            encoding_notes.extend(encoded.notes)
            overflow.extend(encoded.overflow)
            yield from encoded.pieces

    files: dict[str, int] = {}
    digest, supervised, images, weighted = _write(folder, pieces(), is_text, encoding_notes, files)
    notes.extend(encoding_notes)
    if run.config.data.too_long == "auto":
        overflow.refuse_if_large(location, run.config.data.seq_length)
    if not supervised:
        raise UserError("; ".join([f"{location} has no supervised token to learn from", *notes.lines()]) + ".")
    lines = ([] if is_text else [f"{supervised:,} supervised tokens"]) + [counted(images, "image")] * bool(images)
    lines += [f"{counted(weighted, 'sample')} with loss weights"] * bool(weighted)
    info = {"is_text": is_text, "notes": lines + notes.lines(), "digest": digest, "images": images}
    info |= {"is_weighted": bool(weighted), "files": list(files)}
    (folder / "info.json").write_text(json.dumps(info))


def _write(
    folder: Path, pieces: Iterator[Piece], is_text: bool, notes: Notes, files: dict[str, int]
) -> tuple[str, int, int, int]:
    """Returns the digest, and the numbers of supervised tokens, of images and of rows with weights."""
    digest, start, end, supervised, images, weighted = hashlib.sha256(), 0, 0, 0, 0, 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "labels.bin").open("wb") as labels,
        (folder / "weights.bin").open("wb") as weights,
        (folder / "bounds.bin").open("wb") as bounds,
        (folder / ROWS).open("wb") as rows,
        (folder / PLACES).open("wb") as places,
        (folder / RECORDS).open("wb") as records,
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
            if row.weights is not None:
                # All other rows are holes in the file, and read as 0.
                weights.seek(end * np.dtype(np.float32).itemsize)
                put(weights, row.weights, np.float32)
                weighted += 1
            for image in row.images:
                write_image(places, records, image, end)
                digest.update(f"{image.digest} {image.grid}".encode())
                images += 1
            end, supervised = end + len(row.ids), supervised + int((row.labels[1:] != IGNORE).sum())
            if ends_document and end == start:
                notes.add("empty rows skipped", row.where)
            elif ends_document:
                put(bounds, start := end, np.int64)
                write_row(rows, row.where, files)
        weights.truncate(end * np.dtype(np.float32).itemsize if weighted else 0)
    return digest.hexdigest(), supervised, images, weighted
