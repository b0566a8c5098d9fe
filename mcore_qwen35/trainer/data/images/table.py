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
    first, source = records.tell(), image.file.source
    path, held = (None, source) if isinstance(source, bytes) else (source, b"")
    records.write(json.dumps([image.file.where, path, image.digest]).encode() + b"\n" + held)
    places.write(np.array([row_start + image.start, *image.grid, first, records.tell()], dtype=np.int64).tobytes())


class ImageTable:
    def __init__(self, folder: Path, processor: Processor) -> None:
        self.processor = processor
        self._places = np.memmap(folder / PLACES, dtype=np.int64, mode="r").reshape(-1, 5)
        self._starts = np.array(self._places[:, 0])
        self._records = np.memmap(folder / RECORDS, dtype=np.uint8, mode="r")
        self._check = Checker(self._records)

    def between(self, start: int, end: int, moved_to: int) -> list[Image]:
        """Returns the images of these tokens, which begin at `moved_to` in a sequence."""
        images = []
        for at, height, width, first, last in self._places[slice(*self._starts.searchsorted([start, end]))].tolist():
            self._check(first, last)
            line, _, held = self._records[first:last].tobytes().partition(b"\n")
            where, path, digest = json.loads(line)
            file = ImageFile(where, path or held)
            images.append(Image(file, at - start + moved_to, (height, width), digest, self.processor))
        return images
