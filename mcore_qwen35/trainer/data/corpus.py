"""A source, tokenised once into a cache and memory-mapped."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.vision import image_token_id
from mcore_qwen35.trainer.data.cache import cached, folder_for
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
from mcore_qwen35.trainer.data.rows import Text, is_plain_text, kind_of, read_rows
from mcore_qwen35.trainer.data.settings import DataSettings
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
    """The tokens of one source, with its documents end to end."""

    location: Location
    tokens: np.ndarray
    labels: np.ndarray  # unshifted
    bounds: np.ndarray  # each document's start, then the end
    is_text: bool  # text may be cut anywhere; conversations and token rows stay whole
    notes: list[str]
    digest: str  # of the tokens, labels, bounds and images
    provenance: Provenance
    first_document: int = 0  # after `data.split`: the index of its first document in the whole source
    images: ImageTable | None = None
    weights: np.ndarray | None = None  # of each label's loss, if any row has them; 0 in rows that have none
    checkers: tuple[Checker, ...] = ()

    def check(self, start: int, end: int) -> None:
        """Verifies the checksums of these tokens, labels and weights. Call it before they are used."""
        for check in self.checkers:
            check(start, end)

    @property
    def size(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    @property
    def num_documents(self) -> int:
        return len(self.bounds) - 1

    def describe(self) -> str:
        sizes = f"{self.location.source.path}: {self.size:,} tokens in {self.num_documents:,} documents"
        return "; ".join([sizes, *self.notes])


def open_corpus(
    location: Location, settings: DataSettings, earlier_readings: Sequence[int] = (), workers: int = 1
) -> Corpus:
    """Opens the source's cache, and builds it if there is none.

    Args:
        location: The source.
        settings: The tokenizer, and all else that decides the tokens.
        earlier_readings: Earlier values of `_READING`, in order of preference. If one has a cache, that is used. Only
            a resumed run wants that.
        workers: How many processes tokenise.
    """
    identity, is_earlier = _choose_identity(location, settings, earlier_readings)

    def build(folder: Path) -> None:
        _build(folder, location, settings, workers)

    folder = cached(settings.cache_root, identity, build, location.files, _why_damaged)
    info = json.loads((folder / "info.json").read_text())
    tokens = _mapped(folder / "tokens.bin", np.int32)
    bounds = _mapped(folder / "bounds.bin", np.int64)
    labels = None if info["is_text"] else _mapped(folder / "labels.bin", np.int32)
    weights = _mapped(folder / "weights.bin", np.float32) if info.get("is_weighted") else None
    rows = _mapped(folder / ROWS, np.int64).reshape(-1, 2) if "files" in info else None
    images = ImageTable(folder, Processor(settings, f"{location} has images")) if info.get("images") else None
    notes = list(info["notes"])
    if is_earlier:
        notes.append(_EARLIER)
    if not (folder / SIZES).exists():
        notes.append(_UNCHECKED.format(folder))
    return Corpus(
        location=location,
        tokens=tokens,
        labels=tokens if labels is None else labels,
        bounds=bounds,
        is_text=info["is_text"],
        notes=notes,
        digest=info["digest"],
        provenance=Provenance(location.source.path, bounds, info.get("files", []), rows),
        images=images,
        weights=weights,
        checkers=tuple(Checker(values) for values in (tokens, labels, weights) if values is not None),
    )


def _choose_identity(
    location: Location, settings: DataSettings, earlier_readings: Sequence[int]
) -> tuple[tuple[Any, ...], bool]:
    """Returns the identity of the cache to open or build, and whether it is an earlier reading's.

    It looks for a cache of each kind of row in turn, so a source that is cached is never opened.
    """
    kinds = [Conversation] if location.kind == "dataset" else [Text, Tokens, Conversation]
    options = {kind: _options(settings, kind) for kind in kinds}
    current = {kind: _identity(location, settings, kind, options[kind], _READING) for kind in kinds}
    earlier = [
        _identity(location, settings, kind, options[kind], reading) for reading in earlier_readings for kind in kinds
    ]
    for identity in (*earlier, *current.values()):
        if folder_for(settings.cache_root, identity).exists():
            return identity, identity not in current.values()
    if location.kind == "dataset":
        # It may be remote, so it is not opened to see. Conversations are the kind that depends on the most settings.
        return current[Conversation], False
    first_row = next(read_rows(location, Notes(), settings.data))
    return current[kind_of(first_row)], False


def _identity(
    location: Location, settings: DataSettings, kind: type, options: list[Any], reading: int
) -> tuple[Any, ...]:
    """Returns what a cache is named for. Earlier releases' caches are found by it, so it is part of the format."""
    identity = (location.identity(), settings.vocab_size, options)
    is_table = any(suffix.lower() in (".csv", ".tsv") for path in location.files for suffix in path.suffixes)
    is_unchanged_text = is_plain_text(location) or (reading == 2 and kind is Text and not is_table)
    if reading == 1 or is_unchanged_text:
        return identity
    return (*identity, reading, settings.data.drop_null_arguments)


def _mapped(path: Path, dtype: type) -> "np.memmap[Any, Any]":
    return np.memmap(path, dtype=dtype, mode="r")


def _why_damaged(folder: Path) -> str | None:
    """Also compares the files' lengths, which works for a cache that has no checksums."""
    try:
        damage = why_damaged(folder)
        if damage:
            return damage
        is_text = json.loads((folder / "info.json").read_bytes())["is_text"]
        size = _mapped(folder / "bounds.bin", np.int64)[-1]
        names = ["tokens.bin"] if is_text else ["tokens.bin", "labels.bin"]
        for name in names:
            if len(_mapped(folder / name, np.int32)) != size:
                return f"{name} is cut short"
    except (FileNotFoundError, ValueError, KeyError):
        return "one of its files is missing or cut short"
    return None


def _options(settings: DataSettings, kind: type) -> list[Any]:
    """Returns the settings that the tokens of this kind of row depend on. Their order is part of the format."""
    data = settings.data
    if kind is Text:
        return [tokenizer_digest(settings.tokenizer_folder)]
    options: list[Any] = [data.seq_length, data.too_long, data.images is False, data.image_dir, data.image_max_pixels]
    placeholder = image_token_id(settings.model_config)
    if placeholder is not None:
        options += [
            placeholder,
            settings.model_config["vision_config"],
            processor_files(settings.model_folder, settings.tokenizer_folder),
        ]
    if kind is Tokens:
        return options
    template = chat_template(data.chat_template, None) if data.chat_template else None
    return [
        tokenizer_digest(settings.tokenizer_folder),
        *options,
        template,
        data.supervised_turns,
        data.supervise_empty_think,
    ]


def _build(folder: Path, location: Location, settings: DataSettings, workers: int) -> None:
    """Reads and tokenises the source, and writes its cache into `folder`."""
    # The reader runs ahead by a number of batches that depends on the workers, so its notes are kept apart.
    notes = Notes()
    encoding_notes = Notes()
    overflow = Overflow()
    rows = read_rows(location, notes, settings.data)
    first = next(rows)
    is_text = isinstance(first, Text)

    def pieces() -> Iterator[Piece]:
        encoder = Encoder(settings, location, kind_of(first))
        for encoded in map_batches(encoder, chain([first], rows), workers):
            encoding_notes.extend(encoded.notes)
            overflow.extend(encoded.overflow)
            yield from encoded.pieces

    written = _write(folder, pieces(), is_text, encoding_notes)
    notes.extend(encoding_notes)
    if settings.data.too_long == "auto":
        overflow.refuse_if_large(location, settings.data.seq_length)
    if not written.supervised_tokens:
        raise UserError("; ".join([f"{location} has no supervised token to learn from", *notes.lines()]) + ".")

    counts = []
    if not is_text:
        counts.append(f"{written.supervised_tokens:,} supervised tokens")
    if written.images:
        counts.append(counted(written.images, "image"))
    if written.weighted_rows:
        counts.append(f"{counted(written.weighted_rows, 'sample')} with loss weights")
    info = {
        "is_text": is_text,
        "notes": counts + notes.lines(),
        "digest": written.digest,
        "images": written.images,
        "is_weighted": written.weighted_rows > 0,
        "files": list(written.files),
    }
    (folder / "info.json").write_text(json.dumps(info))


@dataclass
class _Written:
    digest: str = ""
    supervised_tokens: int = 0
    images: int = 0
    weighted_rows: int = 0
    files: dict[str, int] = field(default_factory=dict)  # see `write_row`


def _write(folder: Path, pieces: Iterator[Piece], is_text: bool, notes: Notes) -> _Written:
    """Writes the cache's arrays. The digest guards a resume, so the order of its updates is part of the format."""
    written = _Written()
    digest = hashlib.sha256()
    weight_bytes = np.dtype(np.float32).itemsize
    document_start = 0
    end = 0  # of the tokens so far
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "labels.bin").open("wb") as labels,
        (folder / "weights.bin").open("wb") as weights,
        (folder / "bounds.bin").open("wb") as bounds,
        (folder / ROWS).open("wb") as rows,
        (folder / PLACES).open("wb") as places,
        (folder / RECORDS).open("wb") as records,
    ):

        def put(file: BinaryIO, values: np.ndarray | int, dtype: type) -> None:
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
                weights.seek(end * weight_bytes)
                put(weights, row.weights, np.float32)
                written.weighted_rows += 1
            for image in row.images:
                write_image(places, records, image, end)
                digest.update(f"{image.digest} {image.grid}".encode())
                written.images += 1
            end += len(row.ids)
            written.supervised_tokens += int((row.labels[1:] != IGNORE).sum())
            if ends_document and end == document_start:
                notes.add("empty rows skipped", row.where)
            elif ends_document:
                put(bounds, end, np.int64)
                write_row(rows, row.where, written.files)
                document_start = end
        weights.truncate(end * weight_bytes if written.weighted_rows else 0)
    written.digest = digest.hexdigest()
    return written
