"""Puts the embeddings of a round's images in place, on the first stage."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.cached.rounds import ImageSpan, Round
from mcore_qwen35.model.vision.tower import embed_images

_KEPT = 4  # a long image enters over several rounds, and several prompts may ask about one


class Tower:
    def __init__(self, module: Any, images: Sequence[Sequence[Any]]) -> None:
        """`module` is the vision tower, and `images` holds a list for each request."""
        self._module = module
        self._images = images
        self._embedded: OrderedDict[str, Tensor] = OrderedDict()

    def __call__(self, work: Round, embeddings: Tensor) -> dict[str, Tensor]:
        """Returns the merged embeddings, and the rows that the MTP head reads."""
        own = self._rows_of_round(work, embeddings, ahead=0)
        ahead = self._rows_of_round(work, embeddings, ahead=1)
        embeddings[work.image_places(0)] = own
        return {HIDDEN: embeddings, IMAGE_EMBEDDINGS: ahead}

    def _rows_of_round(self, work: Round, embeddings: Tensor, ahead: int) -> Tensor:
        parts = [embeddings[:0]]  # It gives the shape, should the round have no image.
        for _, image, rows in work.image_rows(ahead):
            parts.append(self._rows_of_image(image)[rows])
        return torch.cat(parts)

    def _rows_of_image(self, span: ImageSpan) -> Tensor:
        image = self._images[span.request][span.number]
        if image.digest not in self._embedded:
            patches = torch.from_numpy(image.patches())
            self._embedded[image.digest] = embed_images(self._module, [patches], [image.grid])[:, None]
        self._embedded.move_to_end(image.digest)
        if len(self._embedded) > _KEPT:
            self._embedded.popitem(last=False)
        return self._embedded[image.digest]
