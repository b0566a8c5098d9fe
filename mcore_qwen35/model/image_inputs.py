"""Where a micro-batch's images go: their M-RoPE positions, and the rows that their embeddings replace."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.config.run import Run
from mcore_qwen35.model.inputs import ImageRows, Images, Inputs, sequence_share

# Pillow and numpy release the interpreter's lock, so later micro-batches' images are read while the first ones run.
_READERS = ThreadPoolExecutor(4, "images")


class Image(Protocol):
    @property
    def start(self) -> int:
        """Its first token, in its row."""

    @property
    def grid(self) -> tuple[int, int]:
        """Its height and width in tokens."""

    def patches(self) -> np.ndarray: ...


def mrope_positions(length: int, images: Sequence[tuple[int, tuple[int, int]]]) -> Tensor:
    """[3, length]: time, height and width in one document, given each image's start and grid.

    An image's tokens count rows and columns on from its first position, and the text after it goes on from the largest.
    """
    positions = torch.arange(length).repeat(3, 1)
    for start, (height, width) in images:
        tokens, first = torch.arange(height * width), int(positions[0, start])
        positions[:, start : start + len(tokens)] = first + torch.stack([0 * tokens, tokens // width, tokens % width])
        positions[:, start + len(tokens) :] -= len(tokens) - max(height, width)
    return positions


def with_images(
    inputs: Inputs,
    images: Sequence[Sequence[Image]],
    lengths: Sequence[Sequence[int]],
    run: Run,
    groups: Any,
    reads_pixels: bool,
) -> Inputs:
    """`images` and `lengths` are each row's. A rank embeds only those that reach into its share of the sequence."""
    sizes, seq, device = run.sizes, run.config.data.seq_length, inputs.tokens.device
    batch, (share, shares) = len(inputs.tokens), sequence_share(sizes, groups)
    placed = [(row * seq + image.start, image) for row, held in enumerate(images) for image in held]

    def as_hidden_states(flat: Tensor) -> Tensor:
        """[..., all tokens] -> [..., seq, batch]"""
        return flat.unflatten(-1, (batch, -1)).mT

    # Each token's image, from 1, and its row in that image.
    marks = torch.zeros(2, len(lengths) * seq, dtype=torch.long)
    for number, (start, image) in enumerate(placed, start=1):
        rows = torch.arange(image.grid[0] * image.grid[1])
        marks[0, start : start + len(rows)], marks[1, start : start + len(rows)] = number, rows
    positions = torch.cat([_row_positions(*row, seq) for row in zip(images, lengths, strict=True)], dim=1)
    continues = positions.any(0)  # only a document's first token stands at 0, 0, 0
    ahead = (marks * continues * run.placement.has_mtp).roll(-1, 1)
    own, ahead = (as_hidden_states(x).chunk(shares, 1)[share] for x in (marks, ahead))

    numbers = [number for number in torch.cat([own[0], ahead[0]]).unique().tolist() if number]
    needed = [placed[number - 1][1] for number in numbers]
    counts = torch.tensor([image.grid[0] * image.grid[1] for image in needed], dtype=torch.long)
    first_rows = torch.zeros(len(placed) + 1, dtype=torch.long)
    first_rows[numbers] = counts.cumsum(0) - counts

    def image_rows(marked: Tensor, multiple_of: int) -> ImageRows:
        at = marked[0].nonzero().T
        sources = first_rows[marked[0][tuple(at)]] + marked[1][tuple(at)]
        sources = F.pad(sources, (0, -len(sources) % multiple_of))
        return ImageRows(*(x.contiguous().to(device, non_blocking=True) for x in (at, sources)))

    dtype = getattr(torch, run.config.model.dtype)
    patches = [_READERS.submit(_read, image, dtype) for image in needed if reads_pixels]
    held = Images(patches, [image.grid for image in needed], image_rows(own, 1), image_rows(ahead, batch))
    if not placed:
        return replace(inputs, images=held)
    on_cp_rank = as_hidden_states(positions).chunk(sizes.cp, 1)[groups.cp.rank()]
    return replace(inputs, images=held, positions=on_cp_rank.contiguous().to(device, non_blocking=True))


def _read(image: Image, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(image.patches()).to(dtype)


def _row_positions(images: Sequence[Image], lengths: Sequence[int], seq: int) -> Tensor:
    documents, first = [], 0
    for length in (*lengths, seq - sum(lengths)):
        inside = [(image.start - first, image.grid) for image in images if first <= image.start < first + length]
        documents.append(mrope_positions(length, inside))
        first += length
    return torch.cat(documents, dim=1)
