"""The image that plans and rehearsals give each sequence."""

import math

from mcore_qwen35.config.run import Run
from mcore_qwen35.sources.image_processor import pixel_bounds, processor_config


def largest_image(run: Run, document_length: int) -> int:
    """Returns the side, in tokens, of the largest square that the config allows and a document holds."""
    assert run.vision
    pixels = run.config.data.image_max_pixels or pixel_bounds(processor_config(run.vision, run.source.folder))[1]
    tokens = pixels // (run.vision.patch_size * run.vision.spatial_merge_size) ** 2
    return max(1, math.isqrt(min(tokens, document_length - 1)))
