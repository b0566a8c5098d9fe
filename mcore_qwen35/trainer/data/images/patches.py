"""An image in a sequence, and the patches that the vision tower reads for it."""

import hashlib
import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mcore_qwen35.model.architecture.vision import read_vision
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.settings import DataSettings
from mcore_qwen35.weights.sources.image_processor import pixel_bounds, processor_config


class Processor:
    """transformers' image processor, in its Pillow form. Nothing of it is imported until there is an image."""

    def __init__(self, settings: DataSettings, wanted_by: str) -> None:
        """`wanted_by` begins the error for a model that has no vision tower."""
        self.vision = read_vision(settings.model_config, settings.architecture, wanted_by)
        self.config = processor_config(self.vision, settings.model_folder, settings.tokenizer_folder)
        min_pixels, max_pixels = pixel_bounds(self.config)
        self.max_pixels = settings.data.image_max_pixels or max_pixels
        self.min_pixels = min(min_pixels, self.max_pixels)

    @cached_property
    def hf_processor(self) -> Any:
        import transformers

        # Earlier releases give the Pillow form the plain name.
        kind = getattr(transformers, "Qwen2VLImageProcessorPil", None) or transformers.Qwen2VLImageProcessor
        return kind.from_dict(self.config | {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels})

    def grid(self, picture: Any) -> tuple[int, int]:
        """Returns a Pillow image's height and width in tokens, once it is resized."""
        token_side = self.vision.patch_size * self.vision.spatial_merge_size
        module: Any = inspect.getmodule(type(self.hf_processor))
        height, width = module.smart_resize(picture.height, picture.width, token_side, self.min_pixels, self.max_pixels)
        return height // token_side, width // token_side


@dataclass(frozen=True)
class Image:
    file: ImageFile
    start: int  # its first token
    grid: tuple[int, int]  # its height and width in tokens
    digest: str  # of the file
    processor: Processor

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def patches(self) -> np.ndarray:
        """Reads the file again, and returns the processor's `pixel_values`."""
        content = self.file.content()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise self.file.fault(
                "has changed since the data was prepared. Put it back, or delete the cache (data.cache_dir)."
            )
        picture = self.file.decoded(content)
        return self.processor.hf_processor(images=[picture], return_tensors="np")["pixel_values"]
