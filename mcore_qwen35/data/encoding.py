"""Turns rows into tokens and labels, a bounded batch at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from mcore_qwen35.config.data_section import DataSection
from mcore_qwen35.config.run import Run
from mcore_qwen35.data.chat.conversations import Conversation
from mcore_qwen35.data.chat.template import Rendered, Renderer
from mcore_qwen35.data.chat.tokenizer import chat_template, end_of_document, load_tokenizer
from mcore_qwen35.data.readers.notes import Notes
from mcore_qwen35.data.rows import IGNORE, Text, Tokens, check_vocabulary
from mcore_qwen35.errors import UserError

_BATCH_CHARACTERS = 2**19

Piece = tuple[Tokens, bool]  # and whether it ends its document
_Written = TypeVar("_Written", Text, Rendered)


def encode_text(rows: Iterable[Text], run: Run) -> Iterator[Piece]:
    tokenizer = load_tokenizer(run.tokenizer_folder())
    ending, continued = end_of_document(tokenizer), False
    for batch in _batches(rows):
        for row, ids in zip(batch, _encode(tokenizer, batch)["input_ids"], strict=True):
            if not (continued or row.text.strip()):
                ids = []
            elif row.ends_document:
                ids = ids + ending
            tokens, continued = np.array(ids, dtype=np.int64), not row.ends_document
            check_vocabulary(tokens, run.architecture.vocab_size, row.where, "token id")
            yield Tokens(row.where, tokens, tokens), row.ends_document


def encode_conversations(rows: Iterable[Conversation], run: Run, notes: Notes) -> Iterator[Tokens]:
    """A sample is tokenised whole, as it is when served, and its labels follow from where each token's text lies."""
    data, folder = run.config.data, run.tokenizer_folder()
    template = chat_template(data.chat_template, folder)
    tokenizer = load_tokenizer(folder)
    renderer = Renderer(tokenizer, template, data, notes)
    for batch in _batches(sample for row in rows for sample in renderer.samples(row)):
        encoded = _encode(tokenizer, batch, return_offsets_mapping=True)
        for sample, ids, offsets in zip(batch, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            tokens, (starts, ends) = np.array(ids, dtype=np.int64), np.array(offsets).T
            check_vocabulary(tokens, run.architecture.vocab_size, sample.where, "token id")
            labels = np.full_like(tokens, IGNORE)
            for start, end in sample.spans:
                inside = (ends > start) & (starts < end)
                labels[inside] = tokens[inside]
            yield Tokens(sample.where, tokens, labels, sample.files)


def _encode(tokenizer: Any, batch: list[_Written], **options: bool) -> Any:
    texts = [row.text for row in batch]
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)


def _batches(rows: Iterable[_Written]) -> Iterator[list[_Written]]:
    batch: list[_Written] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.text) + 100
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def fit(rows: Iterable[Tokens], data: DataSection, notes: Notes, keep_unsupervised: bool) -> Iterator[Piece]:
    for row in rows:
        limit = data.seq_length
        if len(row.ids) > limit:
            scale = " (data.image_max_pixels makes images shorter)" * bool(row.images)
            if data.too_long == "error":
                raise UserError(
                    f"{row.where}: {len(row.ids)} tokens are more than data.seq_length ({limit}). "
                    f"Raise that, or set data.too_long to truncate or drop{scale}."
                )
            fate = "dropped" if data.too_long == "drop" else "truncated"
            notes.add(f"rows past {limit} tokens {fate}{scale}", row.where)
            if data.too_long == "drop":
                continue
            # An image is never cut.
            limit = min([limit, *(image.start for image in row.images if image.end > limit)])
        if len(row.ids) and (row.labels[1:limit] == IGNORE).all():
            notes.add(f"rows with nothing supervised{'' if keep_unsupervised else ' dropped'}", row.where)
            if not keep_unsupervised:
                continue
        images = tuple(image for image in row.images if image.end <= limit)
        yield Tokens(row.where, row.ids[:limit], row.labels[:limit], images=images), True
