"""The order in which Megatron's schedules visit a rank's stages."""

from mcore_qwen35.layout.placement import Placement, StagePlan


def is_valid_group_size(size: int, microbatches: int, pp_size: int) -> bool:
    """Megatron's rule for `microbatch_group_size_per_vp_stage`: no group, the last included, is smaller than PP."""
    if not pp_size <= size <= microbatches:
        return False
    remainder = microbatches % size
    return remainder == 0 or remainder >= pp_size


def choose_group_size(microbatches: int, pp_size: int) -> int:
    """Returns the smallest valid group, which keeps the fewest activations. One group of all is always valid."""
    for size in range(pp_size, microbatches):
        if is_valid_group_size(size, microbatches, pp_size):
            return size
    return microbatches


def chunk_order(chunks: int, microbatches: int, group_size: int, backward: bool = False) -> list[tuple[int, int]]:
    """Returns the chunk and micro-batch of each forward (or backward) pass that a rank runs in one step."""
    chunks_in_turn = range(chunks - 1, -1, -1) if backward else range(chunks)
    order: list[tuple[int, int]] = []
    for first in range(0, microbatches, group_size):
        group = range(first, min(first + group_size, microbatches))
        for chunk in chunks_in_turn:
            order.extend((chunk, microbatch) for microbatch in group)
    return order


def visiting_order(
    placement: Placement, pp_rank: int, microbatches: int, group_size: int, backward: bool = False
) -> list[StagePlan]:
    """Returns the stage of each forward (or backward) pass that a rank runs in one step."""
    stages = placement.stages_of(pp_rank)
    return [stages[chunk] for chunk, _ in chunk_order(len(stages), microbatches, group_size, backward)]
