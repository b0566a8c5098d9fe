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
        exact_weights = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact_weights) for weight in exact_weights]  # of the tokens
        # A rate is a source's sequences for each token of the blend. Sequences with more padding need a higher one.
        rates = [share * len(source) / source.size for share, source in zip(self.shares, sources, strict=True)]
        total_tokens = sum(source.size for source in sources)
        self._length = round(sum(rates) * total_tokens)
        # Each source takes a fraction of the positions that the sources before it leave.
        self._fractions = []
        remaining = sum(rates)
        for rate in rates:
            fraction = (rate / remaining).limit_denominator(2**48)
            self._fractions.append(fraction)
            remaining -= rate

    def __len__(self) -> int:
        """An epoch has as many tokens as all the sources together."""
        return self._length

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        rows = [self._row(position, repeat) for position in positions]
        tokens = np.concatenate([row.tokens for row in rows])
        labels = np.concatenate([row.labels for row in rows])
        lengths = [row.lengths[0] for row in rows]
        images = [row.images[0] for row in rows]
        weights = None
        if any(row.weights is not None for row in rows):
            ones = np.ones_like(rows[0].labels, np.float32)
            weights = np.concatenate([ones if row.weights is None else row.weights for row in rows])
        return Batch(tokens, labels, lengths, images, weights)

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        source, place = self._locate(position)
        return source.rows_at(place)

    def _row(self, position: int, repeat: bool) -> Batch:
        if not repeat and position >= len(self):
            first = self.sources[0]
            return first.batch([len(first)], repeat=False)  # all padding
        source, place = self._locate(position)
        return source.batch([place])

    def _locate(self, position: int) -> tuple[Samples | GPTSamples, int]:
        """Returns the source that has this position of the blend, and the position in that source."""
        for source, fraction in zip(self.sources[:-1], self._fractions, strict=False):
            taken_before = _rounded_share(position, fraction)
            if _rounded_share(position + 1, fraction) > taken_before:
                return source, taken_before
            position -= taken_before
        return self.sources[-1], position


def _rounded_share(count: int, fraction: Fraction) -> int:
    """Returns `count * fraction`, with a half rounded up."""
    return (2 * count * fraction.numerator + fraction.denominator) // (2 * fraction.denominator)
