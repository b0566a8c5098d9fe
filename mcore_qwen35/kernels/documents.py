"""Where the documents of a packed sequence begin."""

import math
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
    host_bounds: Tensor  # `bounds`, on the host
    chunks: Tensor  # [n, 2] int32: for each run of up to CHUNK tokens, its document and its number in that document

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> "Documents":
        """Builds the tensors on the host, and copies them to `device` without waiting."""
        host_bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        positions = torch.arange(sum(lengths)) - host_bounds[:-1].repeat_interleave(host_bounds.diff())
        numbered_chunks: list[tuple[int, int]] = []
        for document, length in enumerate(lengths):
            numbered_chunks.extend((document, number) for number in range(math.ceil(length / CHUNK)))
        chunks = host_bounds.new_tensor(numbered_chunks)
        return cls(
            lengths=tuple(lengths),
            bounds=host_bounds.to(device, non_blocking=True),
            positions=positions.to(device, non_blocking=True),
            host_bounds=host_bounds,
            chunks=chunks.to(device, non_blocking=True),
        )
