"""Where the documents of a packed sequence begin."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    """Documents laid end to end in a batch of one. The lengths stay on the host, so no kernel waits to read them."""

    lengths: tuple[int, ...]
    bounds: Tensor  # [documents + 1] int32: each start, then the end
    positions: Tensor  # [seq]: each token's position in its document
    host_bounds: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> "Documents":
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        positions = torch.arange(sum(lengths)) - bounds[:-1].repeat_interleave(bounds.diff())
        return cls(
            tuple(lengths), bounds.to(device, non_blocking=True), positions.to(device, non_blocking=True), bounds
        )
