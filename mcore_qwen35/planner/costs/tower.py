"""The image that plans and rehearsals give each sequence, and the memory that the vision tower takes for it."""

import math

from mcore_qwen35.model.architecture.vision import tower_widths
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.weights.sources.image_processor import pixel_bounds, processor_config


def largest_image(run: Run, document_length: int) -> int:
    """Returns the side, in tokens, of the largest square that the config allows and a document holds."""
    assert run.vision
    pixels = run.config.data.image_max_pixels or pixel_bounds(processor_config(run.vision, run.source.folder))[1]
    tokens = pixels // (run.vision.patch_size * run.vision.spatial_merge_size) ** 2
    return max(1, math.isqrt(min(tokens, document_length - 1)))


def tower_bytes(run: Run, work: Workload, recomputes: bool) -> tuple[float, float]:
    """Returns the bytes that are kept, and the workspace. Ranks that split a sequence share out its images whole."""
    assert run.vision
    depth, hidden, inner, _ = tower_widths(run.vision)
    images = math.ceil(work.micro_batch * work.own_tokens / work.tokens / work.cp)
    each = images * (largest_image(run, work.context) * run.vision.spatial_merge_size) ** 2 * work.itemsize
    block = each * (12 * hidden + 2 * inner)
    if work.trainable.vision != "full":
        return 0, block
    return (each * hidden * (depth + 6), 2 * block) if recomputes else (each * hidden * 6 + depth * block, block)
