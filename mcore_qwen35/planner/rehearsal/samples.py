"""Made-up sequences of the config's length, so that a rehearsal needs no data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mcore_qwen35.planner.costs.tower import largest_image
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.samples import Batch
from mcore_qwen35.trainer.data.token_rows import IGNORE


@dataclass(frozen=True)
class _BlankImage:
    start: int
    grid: tuple[int, int]
    patch_shape: tuple[int, int]  # of a token

    def patches(self) -> np.ndarray:
        return np.zeros((math.prod(self.grid) * self.patch_shape[0], self.patch_shape[1]), dtype=np.float32)


class FullSequences:
    """Each is full. Its documents end in their supervised share, and with a vision tower it begins with an image."""

    def __init__(self, run: Run, rows: Rows) -> None:
        seq = run.config.data.seq_length
        length = min(rows.document_length or seq, seq)
        self.lengths = [min(length, seq - start) for start in range(0, seq, length)]
        self.labels = np.concatenate(
            [np.where(np.arange(n) < (1 - rows.supervised) * n, IGNORE, 0) for n in self.lengths]
        )
        self.images: list[Any] = []
        if vision := run.vision:
            patch_shape = vision.spatial_merge_size**2, 3 * vision.temporal_patch_size * vision.patch_size**2
            self.images = [_BlankImage(0, (largest_image(run, length),) * 2, patch_shape)]

    def __len__(self) -> int:
        return 2**62

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        labels = np.stack([self.labels for _ in positions])
        return Batch(np.zeros_like(labels), labels, [self.lengths] * len(labels), [self.images] * len(labels))

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return [("a made-up row", length) for length in self.lengths]
