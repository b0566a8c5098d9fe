"""Where the documents of a packed sequence begin."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

CHUNK = 64  # the tokens that flash-linear-attention's kernels take at a time


@dataclass(frozen=True)
class Documents:
    """Documents laid end to end in a batch of one. The lengths stay on the host, so no kernel waits to read them."""

    lengths: tuple[int, ...]
    bounds: Tensor  # [documents + 1] int32: each start, then the end
    positions: Tensor  # [seq]: each token's position in its document
    host_bounds: Tensor
    chunks: Tensor  # [n, 2] int32: for each run of up to CHUNK tokens, its document and its number in that

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> "Documents":
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        positions = torch.arange(sum(lengths)) - bounds[:-1].repeat_interleave(bounds.diff())
        chunks = [(document, number) for document, size in enumerate(lengths) for number in range(-(-size // CHUNK))]
        moved = [x.to(device, non_blocking=True) for x in (bounds, positions, bounds.new_tensor(chunks))]
        return cls(tuple(lengths), moved[0], moved[1], bounds, moved[2])
