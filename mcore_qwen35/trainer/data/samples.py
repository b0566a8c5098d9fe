"""Documents arranged into sequences, and the order in which a run reads them. Neither depends on any parallel size."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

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
    # With `data.hidden_states`: starts to read one share of the sequence, and returns `MicroBatch.stored_states`.
    read_states: Callable[[int], Callable[[], Mapping[str, Any]]] | None = None


class Samples:
    """One source's sequences. A sequence, or pack, is a list of pieces: documents, or for text, parts of them."""

    def __init__(self, corpus: Corpus, seq_length: int, packing: bool, shuffle: bool, seed: int) -> None:
        self.corpus = corpus
        self.seq_length = seq_length
        self.shuffle = shuffle
        self.seed = seed
        self.size = corpus.size  # tokens in an epoch

        cuts = piece_bounds(corpus, seq_length, packing)
        starts = cuts[:-1]
        lengths = np.diff(cuts)
        # `packs` says which sequence each piece goes into.
        if not packing:
            packs = np.arange(len(starts))
        elif corpus.is_text:
            packs = (starts - starts[0]) // seq_length
        else:
            order = self._permutation(len(starts), stream=0)
            starts = starts[order]
            lengths = lengths[order]
            packs = _first_fit(lengths, seq_length, _OPEN_PACKS if shuffle else 1)
        by_pack = np.argsort(packs, kind="stable")
        self._starts = starts[by_pack]
        self._lengths = lengths[by_pack]
        self._first_piece = np.searchsorted(packs[by_pack], np.arange(packs.max() + 2))  # of each pack, then the end

        self._epoch = 0
        self._order = self._permutation(len(self), stream=1)  # of the packs in that epoch

    def __len__(self) -> int:
        """Returns the sequences in an epoch."""
        return len(self._first_piece) - 1

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """Returns the sequences at these positions of the run.

        Past the end of an epoch the data repeats. With `repeat=False`, those rows are all padding instead.
        """
        corpus = self.corpus
        rows = [self._pieces(position) if repeat or position < len(self) else [] for position in positions]
        tokens = np.zeros((len(rows), self.seq_length), dtype=np.int64)
        labels = np.full_like(tokens, IGNORE)
        weights = np.zeros(tokens.shape, np.float32)
        images: list[list[Image]] = [[] for _ in rows]
        for row, pieces in enumerate(rows):
            offset = 0
            for start, length in pieces:
                end = start + length
                corpus.check(start, end)
                columns = slice(offset, offset + length)
                tokens[row, columns] = corpus.tokens[start:end]
                labels[row, columns] = corpus.labels[start:end]
                if corpus.weights is not None:
                    weights[row, columns] = corpus.weights[start:end]
                if corpus.images:
                    images[row] += corpus.images.between(start, end, offset)
                offset += length
        lengths = [[length for _, length in pieces] for pieces in rows]
        if not weights.any():
            return Batch(tokens, labels, lengths, images)
        # The cache holds 0 for a row that has no weights of its own.
        return Batch(tokens, labels, lengths, images, np.where(weights > 0, weights, 1))

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return [(self.corpus.provenance.name(start, length), length) for start, length in self._pieces(position)]

    def _pieces(self, position: int) -> list[tuple[int, int]]:
        """Returns the start in the corpus and the length of each piece of a sequence."""
        epoch, index = divmod(position, len(self))
        if epoch != self._epoch:
            self._order = self._permutation(len(self), stream=1 + epoch)
            self._epoch = epoch
        pack = self._order[index]
        pieces = slice(self._first_piece[pack], self._first_piece[pack + 1])
        return list(zip(self._starts[pieces].tolist(), self._lengths[pieces].tolist(), strict=True))

    def _permutation(self, count: int, stream: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(count)
        # RandomState's streams are frozen, so a run that resumes under a newer numpy keeps its order.
        return np.random.RandomState([self.seed, stream]).permutation(count)


def piece_bounds(corpus: Corpus, seq_length: int, packing: bool) -> np.ndarray:
    """Returns where each piece begins, and then the end. They are the same for every seed and in every epoch."""
    return _cut_text(corpus.bounds, seq_length, packing) if corpus.is_text else np.asarray(corpus.bounds)


def _cut_text(bounds: np.ndarray, seq_length: int, packing: bool) -> np.ndarray:
    """Returns the pieces' bounds. Packed, the whole text is cut every `seq_length` tokens; else each document is."""
    if packing:
        return np.union1d(bounds, np.arange(bounds[0], bounds[-1], seq_length))
    counts = (np.diff(bounds) + seq_length - 1) // seq_length  # of each document's pieces
    first_pieces = np.cumsum(counts) - counts
    index_in_document = np.arange(counts.sum()) - np.repeat(first_pieces, counts)
    starts = np.repeat(bounds[:-1], counts) + index_in_document * seq_length
    return np.append(starts, bounds[-1])


def _first_fit(lengths: np.ndarray, seq_length: int, most_open: int) -> np.ndarray:
    """Returns each document's pack: the first open one with room. Past `most_open` packs, the fullest is closed."""
    room: dict[int, int] = {}  # free tokens, by open pack
    packs = np.empty(len(lengths), dtype=np.int64)
    num_packs = 0
    for index, length in enumerate(map(int, lengths)):
        pack = next((pack for pack, free in room.items() if free >= length), None)
        if pack is None:
            if len(room) == most_open:
                fullest = min(room, key=room.__getitem__)
                del room[fullest]
            pack = num_packs
            room[pack] = seq_length
            num_packs += 1
        room[pack] -= length
        packs[index] = pack
    return packs
