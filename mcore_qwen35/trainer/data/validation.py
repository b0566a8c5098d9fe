"""The part of a validation source that every validation reads."""

from collections.abc import Iterable

import numpy as np

from mcore_qwen35.trainer.data.gpt_samples import GPTSamples
from mcore_qwen35.trainer.data.samples import Batch, Samples

_SEED = 0  # It is not train.seed, so that runs can be compared.


class ValidationSample:
    """A stratified sample of at most `size` sequences: one from each equal part of the source, which may be sorted."""

    def __init__(self, whole: Samples | GPTSamples, size: int) -> None:
        self.whole = whole
        count = min(size, len(whole))
        edges = np.arange(count + 1) * len(whole) // count
        self._positions: list[int] = np.random.RandomState(_SEED).randint(edges[:-1], edges[1:]).tolist()

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def stands_for(self) -> float:
        """Returns how many of the source's sequences each one of the sample stands for."""
        return len(self.whole) / len(self)

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """Past the end, the rows are all padding."""
        return self.whole.batch(map(self._in_whole, positions), repeat=False)

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return self.whole.rows_at(self._in_whole(position))

    def _in_whole(self, position: int) -> int:
        return self._positions[position] if position < len(self) else len(self.whole)
