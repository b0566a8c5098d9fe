"""Turns rows into tokens and labels, a bounded batch at a time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mcore_qwen35.trainer.data.chat.conversations import Conversation
from mcore_qwen35.trainer.data.chat.template import Rendered, Renderer
from mcore_qwen35.trainer.data.chat.tokenizer import chat_template, end_of_document, leading_part, load_tokenizer
from mcore_qwen35.trainer.data.image_tokens import place_images
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN
from mcore_qwen35.trainer.data.readers.locations import Location
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.rows import Text
from mcore_qwen35.trainer.data.settings import DataSettings
from mcore_qwen35.trainer.data.token_rows import IGNORE, Tokens, check_vocabulary
from mcore_qwen35.trainer.data.truncation import Overflow, fitted, too_long
from mcore_qwen35.trainer.data.workers import batches

Piece = tuple[Tokens, bool]  # and whether it ends its document


@dataclass
class Encoded:
    pieces: list[Piece] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    overflow: Overflow = field(default_factory=Overflow)


class Encoder:
    """Encodes batches of one `kind` of row. No batch depends on another, so any process may take any batch."""

    def __init__(self, settings: DataSettings, location: Location, kind: type) -> None:
        self.settings = settings
        self.location = location
        self.kind = kind
        folder = settings.tokenizer_folder
        self.template = chat_template(settings.data.chat_template, folder) if kind is Conversation else ""
        self.tokenizer: Any = None if kind is Tokens else load_tokenizer(folder)
        if self.tokenizer is not None:
            self.tokenizer([""])  # This hands its settings to the backend, and turns padding and truncation off.
        self.ending = end_of_document(self.tokenizer) if kind is Text else []

    def __call__(self, batch: list[Any]) -> Encoded:
        if self.kind is Text:
            return Encoded(list(self._texts(batch)))
        encoded = Encoded()
        rows: Iterable[Tokens]
        if self.kind is Tokens:
            vocab_size = self.settings.vocab_size
            rows = (document for row in batch for document in row.documents(self.location, vocab_size))
        else:
            conversations = (row.conversation(self.location) for row in batch)
            rows = self._conversations(conversations, encoded)
        placed = place_images(rows, self.settings)
        data = self.settings.data
        kept = fitted(placed, data, encoded.notes, encoded.overflow, keep_unsupervised=self.kind is Tokens)
        encoded.pieces = [(row, True) for row in kept]
        return encoded

    def _texts(self, rows: list[Text]) -> Iterator[Piece]:
        for row, encoding in zip(rows, self._tokenise(rows), strict=True):
            ids = encoding.ids
            if row.begins_document and not row.text.strip():
                ids = []
            elif row.ends_document:
                ids = ids + self.ending
            tokens = self._checked(ids, row.where)
            yield Tokens(row.where, tokens, tokens), row.ends_document

    def _conversations(self, rows: Iterable[Conversation], encoded: Encoded) -> Iterator[Tokens]:
        """Tokenises each sample whole, as a server would."""
        renderer = Renderer(self.tokenizer, self.template, self.settings.data, encoded.notes)
        # A conversation may give a sample for each turn. Together those are many times its size, so they are batched.
        rendered = (self._shortened(sample, encoded.overflow) for row in rows for sample in renderer.samples(row))
        for samples in batches(rendered, lambda sample: len(sample.text)):
            for sample, encoding in zip(samples, self._tokenise(samples), strict=True):
                yield self._labelled(sample, encoding)

    def _labelled(self, sample: Rendered, encoding: Any) -> Tokens:
        """Supervises the tokens whose text lies in one of the sample's spans."""
        tokens = self._checked(encoding.ids, sample.where)
        weights = np.zeros(len(tokens), np.float32)
        for start, end, weight in sample.spans:
            weights[_tokens_of(encoding, sample.text, start, end)] = weight
        labels = np.where(weights > 0, tokens, IGNORE)
        is_weighted = any(weight != 1 for _, _, weight in sample.spans)
        return Tokens(sample.where, tokens, labels, sample.files, weights=weights if is_weighted else None)

    def _shortened(self, sample: Rendered, overflow: Overflow) -> Rendered:
        """Cuts a huge sample before it is tokenised. More than a sequence is left, so `data.too_long` still applies."""
        data = self.settings.data
        text = leading_part(self.tokenizer, sample.text, data.seq_length)
        cut = len(text)
        if cut == len(sample.text):
            return sample
        if data.too_long == "error":
            raise too_long(sample.where, f"{len(sample.text):,} characters", data)
        shortened = replace(sample, text=text, files=sample.files[: text.count(IMAGE_TOKEN)])
        (encoding,) = self._tokenise([shortened])
        tokens_per_character = len(encoding) / cut
        lost_characters = sum(end - max(start, cut) for start, end, _ in sample.spans if end > cut)
        overflow.count_untokenised(
            math.ceil(lost_characters * tokens_per_character), math.ceil(len(sample.text) * tokens_per_character)
        )
        return shortened

    def _tokenise(self, rows: Sequence[Text | Rendered]) -> Any:
        """Calls the Rust backend, since calling the tokenizer would make Python objects of every token's offsets."""
        return self.tokenizer.backend_tokenizer.encode_batch([row.text for row in rows], add_special_tokens=False)

    def _checked(self, ids: list[int], where: str) -> np.ndarray:
        tokens = np.array(ids, dtype=np.int64)
        check_vocabulary(tokens, self.settings.vocab_size, where, "token id")
        return tokens


def _tokens_of(encoding: Any, text: str, start: int, end: int) -> slice:
    """Returns the tokens that overlap `text[start:end]`.

    A token of the next word is left out, if only its leading space overlaps.
    """
    tokens = range(len(encoding))
    offsets = encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
    stop = bisect_left(tokens, end, first, key=lambda token: offsets(token)[0])
    if stop > first:
        last_start, last_end = offsets(stop - 1)
        if text[last_start:end].isspace() and text[end:last_end].strip():
            stop -= 1
    return slice(first, stop)
