"""Finds a document's states by a hash of its tokens.

A token's state depends only on the tokens before it in its document. So stored states serve any order, seed, packing,
split or blend of the same documents. Here a document is a piece of `Samples`: for text, what is left between two cuts.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.chat.tokenizer import NoTemplateError, chat_template
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.datasets import Datasets
from mcore_qwen35.trainer.data.samples import piece_bounds


def key_of(tokens: np.ndarray) -> int:
    """Returns a signed 64-bit hash of a document. Stores hold it, so the recipe is part of the format."""
    digest = hashlib.sha256(tokens.astype("<i4").tobytes()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def template_of(run: Run) -> str | None:
    """Returns the chat template that the run renders conversations with, if it has one."""
    try:
        return chat_template(run.config.data.chat_template, run.tokenizer_folder())
    except NoTemplateError:
        return None


class KeyIndex(NamedTuple):
    """Finds a document's number by its key."""

    keys: np.ndarray  # sorted
    numbers: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray) -> "KeyIndex":
        """`keys` has each document's, in the order of their numbers."""
        order = np.argsort(keys, kind="stable")
        return cls(keys[order], order)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's number, or -1 where there is none."""
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.numbers[places], -1)


@dataclass(frozen=True)
class Documents:
    """The distinct documents of data.train and data.valid, in the files' order. Each array has an entry for each."""

    corpora: Sequence[Corpus]
    keys: np.ndarray
    corpus_numbers: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, data: Datasets, section: DataSection) -> "Documents":
        corpora = [*data.corpora, *(sample.whole.corpus for sample in data.valid.values())]

        def entries() -> Iterator[tuple[int, int, int, int]]:
            for number, corpus in enumerate(corpora):
                bounds = piece_bounds(corpus, section.seq_length, section.packing)
                corpus.check(bounds[0], bounds[-1])
                for start, end in pairwise(bounds):
                    if end > start:
                        yield key_of(corpus.tokens[start:end]), number, start, end - start

        table = np.fromiter(entries(), dtype=(np.int64, 4))
        _, first_of_each = np.unique(table[:, 0], return_index=True)
        keys, corpus_numbers, starts, lengths = table[np.sort(first_of_each)].T
        return cls(corpora, keys, corpus_numbers, starts, lengths)

    def __len__(self) -> int:
        return len(self.keys)

    def tokens(self, number: int) -> np.ndarray:
        start = self.starts[number]
        return self.corpora[self.corpus_numbers[number]].tokens[start : start + self.lengths[number]]

    def name(self, number: int) -> str:
        """Names the row that a document is from."""
        corpus = self.corpora[self.corpus_numbers[number]]
        return corpus.provenance.name(int(self.starts[number]), int(self.lengths[number]))
