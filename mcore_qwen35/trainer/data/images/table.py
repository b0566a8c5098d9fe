"""A cached source's images: where each lies among the tokens, and which file it is. Pixels are never cached."""

import json
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mcore_qwen35.trainer.data.checksums import Checker
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.patches import Image, Processor

PLACES = "image_places.bin"  # for each image its first token, its grid, and where its record begins and ends
RECORDS = "images.bin"  # a line of JSON, and then the file itself if the row held it


def write_image(places: BinaryIO, records: BinaryIO, image: Image, row_start: int) -> None:
    """Appends an image to `PLACES` and `RECORDS`. `row_start` is its row's first token in the corpus."""
    source = image.file.source
    path = source if isinstance(source, str) else None
    content = source if isinstance(source, bytes) else b""
    header = json.dumps([image.file.where, path, image.digest]).encode()
    record_start = records.tell()
    records.write(header + b"\n" + content)
    place = [row_start + image.start, *image.grid, record_start, records.tell()]
    places.write(np.array(place, dtype=np.int64).tobytes())


class ImageTable:
    def __init__(self, folder: Path, processor: Processor) -> None:
        self.processor = processor
        self._places = np.memmap(folder / PLACES, dtype=np.int64, mode="r").reshape(-1, 5)
        self._starts = np.array(self._places[:, 0])
        self._records = np.memmap(folder / RECORDS, dtype=np.uint8, mode="r")
        self._check = Checker(self._records)

    def between(self, start: int, end: int, moved_to: int) -> list[Image]:
        """Returns the images in the corpus's tokens `start:end`, which begin at `moved_to` in a sequence."""
        first, stop = self._starts.searchsorted([start, end])
        images = []
        for image_start, height, width, record_start, record_end in self._places[first:stop].tolist():
            self._check(record_start, record_end)
            header, _, content = self._records[record_start:record_end].tobytes().partition(b"\n")
            where, path, digest = json.loads(header)
            file = ImageFile(where, path or content)
            images.append(Image(file, image_start - start + moved_to, (height, width), digest, self.processor))
        return images
