"""Reads an image as a person sees it, however it was saved. Nothing is fetched."""

import base64
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from urllib.request import DataHandler, Request

import numpy as np

from mcore_qwen35.errors import UserError

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 * 2**20
MAX_ASPECT_RATIO = 200  # the processor's
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True)
class ImageFile:
    where: str  # the row that names it
    source: str | bytes  # a path, or the file itself where the row holds that
    beside: Path | None = None  # the folder of the row's file

    def fault(self, problem: str) -> UserError:
        name = self.source[:200] if isinstance(self.source, str) else "that the row holds"
        return UserError(f"{self.where}: the image {name} {problem}")

    def located(self, image_dir: Path | None) -> "ImageFile":
        """Returns the file with an absolute path, or with the bytes of a data: URL."""
        if isinstance(self.source, bytes):
            return self
        written = self.source.strip()
        if written.startswith("data:"):
            try:
                content = DataHandler().data_open(Request(written)).read()
            except ValueError:
                raise UserError(f"{self.where}: an image's data: URL is not valid base64.") from None
            return ImageFile(self.where, content)
        if written.startswith("file://"):
            written = unquote(re.sub("^file://(localhost(?=/))?", "", written))
        elif _URL.match(written):
            raise self.fault("is a URL, and nothing is fetched. Download it, and give its path.")
        path = self._find(written, self._folders(image_dir))
        return ImageFile(self.where, str(path.absolute()))

    def _folders(self, image_dir: Path | None) -> list[Path]:
        """Returns where a relative path may begin."""
        if image_dir:
            return [image_dir]
        return [self.beside, Path()] if self.beside else [Path()]

    def _find(self, written: str, folders: list[Path]) -> Path:
        try:
            for name in (written, written.replace("\\", "/")):  # It may be a Windows path.
                named = Path(name).expanduser() if name.startswith("~/") else Path(name)
                for folder in folders:
                    if (folder / named).is_file():
                        return folder / named
        except OSError as error:
            raise self.fault(f"can't be read: {error.strerror}.") from None
        if Path(written).is_absolute():
            raise self.fault("is no file.")
        places = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
        raise self.fault(f"is no file in {places}. Mend the path, or set data.image_dir.")

    def as_written(self) -> str:
        """Returns the image as a row of JSON would give it."""
        if isinstance(self.source, str):
            return self.source
        return f"data:application/octet-stream;base64,{base64.b64encode(self.source).decode()}"

    def content(self) -> bytes:
        try:
            size = len(self.source) if isinstance(self.source, bytes) else Path(self.source).stat().st_size
            if size > MAX_IMAGE_BYTES:
                raise self.fault(f"is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")
            return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()
        except OSError as error:
            raise self.fault(f"can't be read: {error.strerror}.") from None

    def decoded(self, content: bytes) -> Any:
        """Returns the first frame as an upright RGB Pillow image, with anything transparent laid over white."""
        from PIL import Image, ImageOps

        Image.init()
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
        too_large = f"than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
        try:
            image = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS:
                raise self.fault(f"is {width} x {height}, more {too_large}")
            if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
                raise self.fault(f"is {width} x {height}, past the limit of {MAX_ASPECT_RATIO} to 1. Crop or pad it.")
            upright = self._in_8_bits(ImageOps.exif_transpose(image), image.format)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
        except Image.DecompressionBombError:
            raise self.fault(f"has more {too_large}") from None
        except Image.UnidentifiedImageError:
            raise self.fault(f"is none of {', '.join(FORMATS)}. Convert it, or drop the row.") from None
        except UserError:
            raise
        except Exception as error:  # a decoder that meets damaged bytes can raise anything
            raise self.fault(f"is damaged ({error}). Replace it, or drop the row.") from None

    def _in_8_bits(self, image: Any, kind: str | None) -> Any:
        """Pillow's own conversion clips 16-bit grey, which turns nearly all of it white."""
        from PIL import Image

        if not image.mode.startswith(("I", "F")):
            return image
        values = np.asarray(image)
        is_32_bit = image.mode == "F" or (image.mode == "I" and kind == "TIFF")
        if is_32_bit or values.min() < 0 or values.max() >= 2**16:
            raise self.fault("holds floats or 32-bit integers, which have no agreed white. Save it in 8 or 16 bits.")
        values = np.where(values == image.info.get("transparency"), 2**16 - 1, values)
        return Image.fromarray((values / 257).round().astype(np.uint8))
