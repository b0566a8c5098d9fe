"""Several sources read as one, each with its share of the tokens."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from mcore_qwen35.trainer.data.gpt_samples import GPTSamples
from mcore_qwen35.trainer.data.samples import Batch, Samples


class Blend:
    """Sources take turns evenly, and each goes through its own epochs. A position's sample follows from it alone."""

    def __init__(self, sources: Sequence[Samples | GPTSamples], weights: Sequence[float]) -> None:
        self.sources = sources
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact) for weight in exact]
        # A source whose sequences hold more padding needs more of them for the same share of tokens.
        rates = [share * len(source) / source.size for share, source in zip(self.shares, sources, strict=True)]
        self._length = round(sum(rates) * sum(source.size for source in sources))
        self._takes, rest = [], sum(rates)
        for rate in rates:
            self._takes.append((rate / rest).limit_denominator(2**48).as_integer_ratio())
            rest -= rate

    def __len__(self) -> int:
        """An epoch has as many tokens as all the sources together."""
        return self._length

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        first = self.sources[0]
        rows = [
            self._row(position) if repeat or position < len(self) else first.batch([len(first)], repeat=False)
            for position in positions
        ]
        tokens, labels = np.concatenate([row.tokens for row in rows]), np.concatenate([row.labels for row in rows])
        weights = None
        if any(row.weights is not None for row in rows):
            ones = np.ones_like(rows[0].labels, np.float32)
            weights = np.concatenate([ones if row.weights is None else row.weights for row in rows])
        return Batch(tokens, labels, [row.lengths[0] for row in rows], [row.images[0] for row in rows], weights)

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        source, place = self._locate(position)
        return source.rows_at(place)

    def _row(self, position: int) -> Batch:
        source, place = self._locate(position)
        return source.batch([place])

    def _locate(self, position: int) -> tuple[Samples | GPTSamples, int]:
        """Each source takes its fraction of the positions that those before it leave, and the last takes the rest."""
        for source, (taken, of) in zip(self.sources[:-1], self._takes, strict=False):
            before, after = ((2 * count * taken + of) // (2 * of) for count in (position, position + 1))
            if after > before:
                return source, before
            position -= before
        return self.sources[-1], position
