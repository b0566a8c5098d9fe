"""Turns a row's images into runs of placeholder tokens, and into the patches that the vision tower reads."""

import hashlib
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.vision import image_token_id, read_vision
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN, counted
from mcore_qwen35.weights.sources.image_processor import pixel_bounds, processor_config

if TYPE_CHECKING:
    from mcore_qwen35.trainer.data.token_rows import Tokens

_READERS, _ROWS_AHEAD = 8, 32


class Processor:
    """transformers' image processor, in its Pillow form. Nothing of it is imported until there is an image."""

    def __init__(self, run: Run, wanted_by: str) -> None:
        self.vision = read_vision(run.source.config, run.architecture, wanted_by)
        self.settings = processor_config(self.vision, run.source.folder, run.tokenizer_folder())
        least, most = pixel_bounds(self.settings)
        most = run.config.data.image_max_pixels or most
        self.pixels = min(least, most), most

    @cached_property
    def theirs(self) -> Any:
        import transformers

        # Earlier releases give the Pillow form the plain name.
        kind = getattr(transformers, "Qwen2VLImageProcessorPil", None) or transformers.Qwen2VLImageProcessor
        return kind.from_dict(self.settings | dict(zip(("min_pixels", "max_pixels"), self.pixels, strict=True)))

    def grid(self, picture: Any) -> tuple[int, int]:
        side = self.vision.patch_size * self.vision.spatial_merge_size
        module: Any = inspect.getmodule(type(self.theirs))
        height, width = module.smart_resize(picture.height, picture.width, side, *self.pixels)
        return height // side, width // side


@dataclass(frozen=True)
class Image:
    file: ImageFile
    start: int  # its first token
    grid: tuple[int, int]  # its height and width in tokens
    digest: str  # of the file
    processor: Processor

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]

    def patches(self) -> np.ndarray:
        content = self.file.content()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise self.file.fault(
                "has changed since the data was prepared. Put it back, or delete the cache (data.cache_dir)."
            )
        return self.processor.theirs(images=[self.file.decoded(content)], return_tensors="np")["pixel_values"]


def place_images(rows: Iterable["Tokens"], run: Run, ignore: int) -> Iterator["Tokens"]:
    """Returns each row with a token for each of its images' embeddings.

    Every image is decoded, so a bad one is found now.
    """
    data, processor = run.config.data, None
    placeholder = None if data.images is False else image_token_id(run.source.config)
    pending: deque[Future[Tokens] | Tokens] = deque()
    with ThreadPoolExecutor(_READERS) as readers:
        for row in rows:
            if row.files and data.images is False:
                raise UserError(f"{row.where}: a message holds an image, and data.images is false. Remove one of them.")
            if row.files and not processor:
                processor = Processor(run, f"{row.where}: the row has an image")
                _ = processor.theirs  # imported here, and not by several threads at once
            if row.files and processor:
                pending.append(readers.submit(_placed, row, processor, run, ignore))
            elif placeholder is not None and (places := int((row.ids == placeholder).sum())):
                raise UserError(
                    f"{row.where}: the row has no image but {counted(places, 'placeholder')} ({IMAGE_TOKEN}, id "
                    f"{placeholder}). List its images in `images`, or for data that is all text set data.images: false."
                )
            else:
                pending.append(row)
            while pending and (len(pending) > _ROWS_AHEAD or not isinstance(pending[0], Future)):
                yield _result(pending.popleft())
        yield from map(_result, pending)


def _result(held: "Future[Tokens] | Tokens") -> "Tokens":
    return held.result() if isinstance(held, Future) else held


def _placed(row: "Tokens", processor: Processor, run: Run, ignore: int) -> "Tokens":
    """The row has one placeholder for each image, or as a processor writes it, one for each embedding."""
    images = []
    for file in (file.located(run.config.data.image_dir) for file in row.files):
        content = file.content()
        grid = processor.grid(file.decoded(content))
        images.append(Image(file, 0, grid, hashlib.sha256(content).hexdigest(), processor))
    placeholder, sizes = processor.vision.image_token_id, np.array([image.end for image in images])
    repeats, marked = np.ones_like(row.ids), row.ids == placeholder
    if marked.sum() == len(images):
        repeats[marked] = sizes
    row = replace(row, labels=np.where(marked, ignore, row.labels)).select(np.arange(len(repeats)).repeat(repeats))
    places, ends = np.flatnonzero(row.ids == placeholder), sizes.cumsum()
    if len(places) != ends[-1] or (places[ends - 1] - places[ends - sizes] != sizes - 1).any():
        raise UserError(
            f"{row.where}: the row has {counted(len(images), 'image')}, of {', '.join(map(str, sizes))} tokens, but "
            f"{counted(int(marked.sum()), 'placeholder')} (id {placeholder}). Each image needs one, or an unbroken run "
            f"of as many as it has tokens. The tokenizer must give {IMAGE_TOKEN} that id."
        )
    placed = (replace(image, start=int(start)) for image, start in zip(images, places[ends - sizes], strict=True))
    return replace(row, images=tuple(placed))
