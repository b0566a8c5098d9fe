"""Documents arranged into sequences, and the order in which a run reads them. Neither depends on any parallel size."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.images.patches import Image
from mcore_qwen35.trainer.data.token_rows import IGNORE

_OPEN_PACKS = 16


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # [batch, seq]
    labels: np.ndarray  # [batch, seq], unshifted
    lengths: list[list[int]]  # each row's documents; padding follows them
    images: list[list[Image]]  # each row's
    weights: np.ndarray | None = None  # [batch, seq], unshifted: of each label's loss, where they are not all 1


class Samples:
    def __init__(self, corpus: Corpus, seq_length: int, packing: bool, shuffle: bool, seed: int) -> None:
        self.corpus, self.seq_length, self.shuffle, self.seed = corpus, seq_length, shuffle, seed
        self.size = corpus.size  # tokens in an epoch
        cuts = _cut_text(corpus.bounds, seq_length, packing) if corpus.is_text else np.asarray(corpus.bounds)
        starts, lengths = cuts[:-1], np.diff(cuts)
        if not packing:
            packs = np.arange(len(starts))
        elif corpus.is_text:
            packs = (starts - starts[0]) // seq_length
        else:
            order = self._permutation(len(starts), stream=0)
            starts, lengths = starts[order], lengths[order]
            packs = _first_fit(lengths, seq_length, _OPEN_PACKS if shuffle else 1)
        by_pack = np.argsort(packs, kind="stable")
        self._starts, self._lengths = starts[by_pack], lengths[by_pack]
        self._first_piece = np.searchsorted(packs[by_pack], np.arange(packs.max() + 2))
        self._epoch, self._order = 0, self._permutation(len(self), stream=1)

    def __len__(self) -> int:
        """Returns the sequences in an epoch."""
        return len(self._first_piece) - 1

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """Returns the sequences at these positions of the run.

        Past the end, the data repeats, or the rows are all padding.
        """
        rows = [self._pieces(position) if repeat or position < len(self) else [] for position in positions]
        tokens = np.zeros((len(rows), self.seq_length), dtype=np.int64)
        labels = np.full_like(tokens, IGNORE)
        weights = np.zeros(tokens.shape, np.float32)
        images: list[list[Image]] = [[] for _ in rows]
        for row, pieces in enumerate(rows):
            at = 0
            for start, length in pieces:
                self.corpus.check(start, start + length)
                tokens[row, at : at + length] = self.corpus.tokens[start : start + length]
                labels[row, at : at + length] = self.corpus.labels[start : start + length]
                if self.corpus.weights is not None:
                    weights[row, at : at + length] = self.corpus.weights[start : start + length]
                if self.corpus.images:
                    images[row] += self.corpus.images.between(start, start + length, at)
                at += length
        lengths = [[length for _, length in pieces] for pieces in rows]
        return Batch(tokens, labels, lengths, images, np.where(weights > 0, weights, 1) if weights.any() else None)

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return [(self.corpus.provenance.name(start, length), length) for start, length in self._pieces(position)]

    def _pieces(self, position: int) -> list[tuple[int, int]]:
        epoch, index = divmod(position, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._permutation(len(self), stream=1 + epoch)
        held = slice(*self._first_piece[self._order[index] : self._order[index] + 2])
        return list(zip(self._starts[held].tolist(), self._lengths[held].tolist(), strict=True))

    def _permutation(self, count: int, stream: int) -> np.ndarray:
        # RandomState's streams are frozen, so a run that resumes under a newer numpy keeps its order.
        return np.random.RandomState([self.seed, stream]).permutation(count) if self.shuffle else np.arange(count)


def _cut_text(bounds: np.ndarray, seq_length: int, packing: bool) -> np.ndarray:
    """Packed, the whole text is cut every `seq_length` tokens; unpacked, each document is."""
    if packing:
        return np.union1d(bounds, np.arange(bounds[0], bounds[-1], seq_length))
    pieces = -(-np.diff(bounds) // seq_length)
    number = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    return np.append(np.repeat(bounds[:-1], pieces) + number * seq_length, bounds[-1])


def _first_fit(lengths: np.ndarray, seq_length: int, most_open: int) -> np.ndarray:
    """Returns each document's pack, the first open one with room. Opening one too many closes the fullest."""
    room: dict[int, int] = {}
    packs, opened = np.empty(len(lengths), dtype=np.int64), 0
    for index, length in enumerate(map(int, lengths)):
        pack = next((pack for pack, free in room.items() if free >= length), opened)
        if pack == opened:
            if len(room) == most_open:
                del room[min(room, key=room.__getitem__)]
            room[pack], opened = seq_length, opened + 1
        room[pack] -= length
        packs[index] = pack
    return packs
