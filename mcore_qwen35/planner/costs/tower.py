"""The image that plans and rehearsals give each sequence, and the memory that the vision tower takes for it."""

import math

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.model.architecture.vision import Vision, tower_widths
from mcore_qwen35.planner.costs.parts import Cost, memory_only
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.weights.sources.image_processor import pixel_bounds, processor_config


def largest_image(model: ModelDescription, max_pixels: int | None, document_length: int) -> int:
    """Returns the side, in tokens, of the largest square image that the config allows and a document holds."""
    assert model.vision
    if not max_pixels:
        _, max_pixels = pixel_bounds(processor_config(model.vision, model.source.folder))
    pixels_per_token = (model.vision.patch_size * model.vision.spatial_merge_size) ** 2
    tokens = min(max_pixels // pixels_per_token, document_length - 1)
    return max(1, math.isqrt(tokens))


def tower_cost(vision: Vision, work: Workload, image_side: int, recomputes: bool) -> Cost:
    """Returns the tower's memory for one image in each sequence. Its time is not modelled."""
    depth, hidden, intermediate, _ = tower_widths(vision)
    # Ranks that split a sequence share out its images whole.
    images = math.ceil(work.micro_batch * work.own_tokens / work.tokens / work.cp)
    patches = images * (image_side * vision.spatial_merge_size) ** 2
    hidden_state = patches * hidden * work.itemsize
    one_block = patches * (12 * hidden + 2 * intermediate) * work.itemsize
    outside_blocks = 6 * hidden_state
    if work.trainable.vision != "full":
        return memory_only(workspace=one_block)
    if recomputes:
        return memory_only(kept=outside_blocks + depth * hidden_state, workspace=2 * one_block)
    return memory_only(kept=outside_blocks + depth * one_block, workspace=one_block)
