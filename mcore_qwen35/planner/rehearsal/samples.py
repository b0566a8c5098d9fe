"""Made-up sequences of the config's length, so that a rehearsal needs no data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mcore_qwen35.planner.costs.tower import largest_image
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.samples import Batch
from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.trainer.hidden_states.sizes import stored_names, stored_shape


@dataclass(frozen=True)
class _BlankImage:
    start: int
    grid: tuple[int, int]
    patches_per_token: int
    values_per_patch: int

    def patches(self) -> np.ndarray:
        count = math.prod(self.grid) * self.patches_per_token
        return np.zeros((count, self.values_per_patch), dtype=np.float32)


def _labels(length: int, supervised_share: float) -> np.ndarray:
    is_prompt = np.arange(length) < (1 - supervised_share) * length
    return np.where(is_prompt, IGNORE, 0)


class FullSequences:
    """An endless dataset that repeats one sequence without padding.

    The end of each of its documents is supervised. If the model has a vision tower, the sequence begins with an image.
    """

    def __init__(self, run: Run, rows: Rows) -> None:
        seq = run.config.data.seq_length
        length = min(rows.document_length or seq, seq)
        self.lengths = [min(length, seq - start) for start in range(0, seq, length)]
        self.labels = np.concatenate([_labels(each, rows.supervised) for each in self.lengths])
        self._run = run
        self.images: list[Any] = []
        vision = run.vision
        if vision:
            side = largest_image(run.description, run.config.data.image_max_pixels, length)
            patches_per_token = vision.spatial_merge_size**2
            values_per_patch = 3 * vision.temporal_patch_size * vision.patch_size**2
            self.images = [_BlankImage(0, (side, side), patches_per_token, values_per_patch)]

    def __len__(self) -> int:
        return 2**62

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        labels = np.stack([self.labels for _ in positions])
        batch = Batch(np.zeros_like(labels), labels, [self.lengths] * len(labels), [self.images] * len(labels))
        if not self._run.config.data.hidden_states:
            return batch
        return replace(batch, read_states=lambda share: partial(self._blank_states, len(labels)))

    def _blank_states(self, rows: int) -> dict[str, torch.Tensor]:
        run = self._run
        shape = stored_shape(run, rows)
        return {name: torch.empty(shape, dtype=getattr(torch, run.config.model.dtype)) for name in stored_names(run)}

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return [("a made-up row", length) for length in self.lengths]
