"""Expands the placeholder of each of a row's images to one token for each of the image's embeddings."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.vision import image_token_id
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.patches import Image, Processor
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN, counted
from mcore_qwen35.trainer.data.settings import DataSettings
from mcore_qwen35.trainer.data.token_rows import IGNORE, Tokens

_READER_THREADS = 8
_ROWS_AHEAD = 32


def place_images(rows: Iterable[Tokens], settings: DataSettings) -> Iterator[Tokens]:
    """Yields the rows in order, with their placeholders expanded and `images` filled in.

    Every image is decoded, so a bad one is found now and not during training.
    """
    images_are_off = settings.data.images is False
    placeholder = None if images_are_off else image_token_id(settings.model_config)
    processor = None
    pending: deque[Future[Tokens] | Tokens] = deque()
    with ThreadPoolExecutor(_READER_THREADS) as readers:
        for row in rows:
            if not row.files:
                _refuse_placeholders(row, placeholder)
                pending.append(row)
            elif images_are_off:
                raise UserError(f"{row.where}: a message holds an image, and data.images is false. Remove one of them.")
            else:
                if processor is None:
                    processor = Processor(settings, f"{row.where}: the row has an image")
                    _ = processor.hf_processor  # imported here, and not by several threads at once
                pending.append(readers.submit(_expanded, row, processor, settings.data.image_dir))
            while pending and (len(pending) > _ROWS_AHEAD or not isinstance(pending[0], Future)):
                yield _result(pending.popleft())
        yield from map(_result, pending)


def _result(row: Future[Tokens] | Tokens) -> Tokens:
    return row.result() if isinstance(row, Future) else row


def _refuse_placeholders(row: Tokens, placeholder: int | None) -> None:
    if placeholder is None:
        return
    count = int((row.ids == placeholder).sum())
    if count:
        raise UserError(
            f"{row.where}: the row has no image but {counted(count, 'placeholder')} ({IMAGE_TOKEN}, id "
            f"{placeholder}). List its images in `images`, or for data that is all text set data.images: false."
        )


def _read_image(file: ImageFile, processor: Processor) -> Image:
    content = file.content()
    grid = processor.grid(file.decoded(content))
    return Image(file, 0, grid, hashlib.sha256(content).hexdigest(), processor)


def _expanded(row: Tokens, processor: Processor, image_dir: Path | None) -> Tokens:
    """The row has one placeholder for each image, or, if a processor has expanded them, one for each embedding."""
    images = [_read_image(file.located(image_dir), processor) for file in row.files]
    sizes = np.array([image.num_tokens for image in images])
    placeholder = processor.vision.image_token_id
    is_placeholder = row.ids == placeholder
    given = int(is_placeholder.sum())

    repeats = np.ones_like(row.ids)
    if given == len(images):
        repeats[is_placeholder] = sizes
    row = replace(row, labels=np.where(is_placeholder, IGNORE, row.labels))
    row = row.select(np.arange(len(repeats)).repeat(repeats))

    places = np.flatnonzero(row.ids == placeholder)
    lasts = sizes.cumsum() - 1  # each image's last and first index in `places`
    firsts = lasts - sizes + 1
    if len(places) != sizes.sum() or (places[lasts] - places[firsts] != sizes - 1).any():
        raise UserError(
            f"{row.where}: the row has {counted(len(images), 'image')}, of {', '.join(map(str, sizes))} tokens, but "
            f"{counted(given, 'placeholder')} (id {placeholder}). Each image needs one, or an unbroken run "
            f"of as many as it has tokens. The tokenizer must give {IMAGE_TOKEN} that id."
        )
    placed = [replace(image, start=int(start)) for image, start in zip(images, places[firsts], strict=True)]
    return replace(row, images=tuple(placed))
