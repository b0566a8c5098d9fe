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
    """`images` are each row's. A rank embeds only those that reach into its share of the sequence.

    Only a rank that holds the tower gives the `dtype` to read their pixels in.
    """
    batch, (share, shares), total = len(host.tokens), host.share, host.tokens.numel()
    placed = [(row * total // len(images) + image.start, image) for row, held in enumerate(images) for image in held]

    def as_hidden_states(flat: Tensor) -> Tensor:
        """Turns [..., all tokens] into [..., seq, batch]."""
        return flat.unflatten(-1, (batch, -1)).mT

    # Each token's image, from 1, and its row in that image.
    marks = torch.zeros(2, total, dtype=torch.long)
    for number, (start, image) in enumerate(placed, start=1):
        rows = torch.arange(image.grid[0] * image.grid[1])
        marks[0, start : start + len(rows)], marks[1, start : start + len(rows)] = number, rows
    documents = (
        mrope_positions(end - first, [(start - first, image.grid) for start, image in placed if first <= start < end])
        for first, end in pairwise(accumulate(host.spans, initial=0))
    )
    positions = torch.cat(list(documents), dim=1)
    continues = positions.any(0)  # only a document's first token stands at 0, 0, 0
    ahead = (marks * continues * has_mtp).roll(-1, 1)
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
        return ImageRows(host.to_device(at), host.to_device(sources))

    patches = [_READERS.submit(_read, image, dtype) for image in needed if dtype]
    held = Images(patches, [image.grid for image in needed], image_rows(own, 1), image_rows(ahead, batch))
    if not placed:
        return replace(inputs, images=held)
    on_cp_rank = as_hidden_states(positions).chunk(host.groups.cp.size(), 1)[host.groups.cp.rank()]
    return replace(inputs, images=held, positions=host.to_device(on_cp_rank))


def put_images(tower: Any, embeddings: Tensor, inputs: MicroBatch) -> dict[str, Tensor]:
    """Returns the embeddings with the images' in place, and the rows that the MTP head will read."""
    images = inputs.images
    assert images
    rows = embed_images(tower, [patches.result() for patches in images.patches], images.grids)
    ahead = rows.index_select(0, images.ahead.sources).unflatten(0, (inputs.image_length, len(inputs.tokens)))
    return {HIDDEN: images.own.put(embeddings, rows.index_select(0, images.own.sources)), IMAGE_EMBEDDINGS: ahead}


def _read(image: Image, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(image.patches()).to(dtype)
