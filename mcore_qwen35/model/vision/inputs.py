"""Where a micro-batch's images go: their M-RoPE positions, and the rows that their embeddings replace."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.microbatch import HostBatch, ImageRows, Images, MicroBatch
from mcore_qwen35.model.rope import mrope_positions
from mcore_qwen35.model.vision.tower import embed_images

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


def with_images(
    inputs: MicroBatch, host: HostBatch, images: Sequence[Sequence[Image]], has_mtp: bool, dtype: torch.dtype | None
) -> MicroBatch:
    """Returns the micro-batch with its images, and with M-RoPE's positions if it has any.

    A rank embeds only the images that reach into its share of the sequence.

    Args:
        inputs: This rank's share of `host`.
        host: The whole micro-batch.
        images: Each row's images.
        has_mtp: Whether an MTP head will read the next tokens' embeddings.
        dtype: What to read the pixels in. None on a rank that doesn't hold the tower, which then reads none.
    """
    batch = len(host.tokens)
    total = host.tokens.numel()
    placed = []  # each image, with the place of its first token among all the micro-batch's tokens
    for row, in_row in enumerate(images):
        row_start = row * total // len(images)
        placed += [(row_start + image.start, image) for image in in_row]
    positions = _positions(host.spans, placed)

    def as_hidden_states(flat: Tensor) -> Tensor:
        """Turns [..., all tokens] into [..., seq, batch]."""
        return flat.unflatten(-1, (batch, -1)).mT

    marks = _marks(total, placed)
    if has_mtp:
        continues_document = positions.any(0)  # Only a document's first token stands at 0, 0, 0.
        next_marks = marks.where(continues_document, 0).roll(-1, 1)
    else:
        next_marks = torch.zeros_like(marks)
    share, shares = host.share
    own = as_hidden_states(marks).chunk(shares, 1)[share]
    ahead = as_hidden_states(next_marks).chunk(shares, 1)[share]

    # The tower's output will hold the rows of the needed images, end to end.
    numbers = [number for number in torch.cat([own[0], ahead[0]]).unique().tolist() if number]
    needed = [placed[number - 1][1] for number in numbers]
    counts = torch.tensor([image.grid[0] * image.grid[1] for image in needed], dtype=torch.long)
    first_rows = torch.zeros(len(placed) + 1, dtype=torch.long)
    first_rows[numbers] = counts.cumsum(0) - counts

    def image_rows(marked: Tensor, multiple_of: int) -> ImageRows:
        image_numbers, rows_in_image = marked
        at = image_numbers.nonzero().T
        sources = first_rows[image_numbers[tuple(at)]] + rows_in_image[tuple(at)]
        sources = F.pad(sources, (0, -len(sources) % multiple_of))
        return ImageRows(host.to_device(at), host.to_device(sources))

    patches = [_READERS.submit(_read, image, dtype) for image in needed] if dtype else []
    grids = [image.grid for image in needed]
    inputs = replace(inputs, images=Images(patches, grids, image_rows(own, 1), image_rows(ahead, batch)))
    if not placed:
        return inputs
    on_cp_rank = as_hidden_states(positions).chunk(host.groups.cp.size(), 1)[host.groups.cp.rank()]
    return replace(inputs, positions=host.to_device(on_cp_rank))


def _positions(spans: Sequence[int], placed: Sequence[tuple[int, Image]]) -> Tensor:
    """Returns M-RoPE's [3, all tokens] positions, which start anew in each document."""
    by_document = []
    for first, end in pairwise(accumulate(spans, initial=0)):
        in_document = [(start - first, image.grid) for start, image in placed if first <= start < end]
        by_document.append(mrope_positions(end - first, in_document))
    return torch.cat(by_document, dim=1)


def _marks(tokens: int, placed: Sequence[tuple[int, Image]]) -> Tensor:
    """Returns [2, tokens]: the number of each token's image, from 1, and its row in that image. Text has zeros."""
    marks = torch.zeros(2, tokens, dtype=torch.long)
    for number, (start, image) in enumerate(placed, start=1):
        height, width = image.grid
        end = start + height * width
        marks[0, start:end] = number
        marks[1, start:end] = torch.arange(height * width)
    return marks


def put_images(tower: Any, embeddings: Tensor, inputs: MicroBatch) -> dict[str, Tensor]:
    """Returns the embeddings with the images' in place, and the rows that the MTP head will read."""
    images = inputs.images
    assert images
    rows = embed_images(tower, [patches.result() for patches in images.patches], images.grids)
    ahead = rows.index_select(0, images.ahead.sources).unflatten(0, (inputs.image_length, len(inputs.tokens)))
    merged = images.own.put(embeddings, rows.index_select(0, images.own.sources))
    return {HIDDEN: merged, IMAGE_EMBEDDINGS: ahead}


def _read(image: Image, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(image.patches()).to(dtype)
