"""The order in which Megatron's schedules visit a rank's stages."""

from mcore_qwen35.layout.placement import Placement, StagePlan


def is_valid_group_size(size: int, microbatches: int, pp_size: int) -> bool:
    """Megatron's rule for `microbatch_group_size_per_vp_stage`: no group, the last included, is smaller than PP."""
    return pp_size <= size <= microbatches and not 0 < microbatches % size < pp_size


def choose_group_size(microbatches: int, pp_size: int) -> int:
    """Returns the smallest valid group, which keeps the fewest activations. One group of all is always valid."""
    sizes = range(pp_size, microbatches)
    return next((size for size in sizes if is_valid_group_size(size, microbatches, pp_size)), microbatches)


def chunk_order(chunks: int, microbatches: int, group_size: int, backward: bool = False) -> list[tuple[int, int]]:
    """Returns the chunk and micro-batch of each forward (or backward) pass that a rank runs in one step."""
    return [
        (chunk, microbatch)
        for first in range(0, microbatches, group_size)
        for chunk in range(chunks)[:: -1 if backward else 1]
        for microbatch in range(first, min(first + group_size, microbatches))
    ]


def visiting_order(
    placement: Placement, pp_rank: int, microbatches: int, group_size: int, backward: bool = False
) -> list[StagePlan]:
    """Returns the stage of each of those passes."""
    chunks = placement.stages_of(pp_rank)
    return [chunks[chunk] for chunk, _ in chunk_order(len(chunks), microbatches, group_size, backward)]
