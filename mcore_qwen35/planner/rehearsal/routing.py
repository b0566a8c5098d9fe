"""Routes tokens by their positions alone, so that each expert gets a known share of them."""

import functools

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, inside_the_device


def force_routing(experts: int, expert_ranks: int, imbalance: float = 1.0) -> None:
    """From now on every router's choice of experts is fixed, whatever its scores.

    Args:
        experts: The number of a layer's experts.
        expert_ranks: The expert-parallel size.
        imbalance: The first rank's experts get this multiple of the mean load, and the others share the rest evenly.
    """
    local_experts = experts // expert_ranks
    other_experts = experts - local_experts
    load_of_others = (expert_ranks - imbalance) / max(1, expert_ranks - 1)
    loads = [imbalance] * local_experts + [load_of_others] * other_experts
    # Each expert owns a stretch of the interval from 0 to 1, in proportion to its load.
    ends = torch.tensor(loads, dtype=torch.float64).cumsum(0) / sum(loads)

    @functools.cache
    def choices(tokens: int, count: int) -> Tensor:
        """Returns [tokens, count] experts. A token's points lie too far apart for two to fall on one expert."""
        points = (torch.arange(count * tokens, dtype=torch.float64) + 0.5) / (count * tokens)
        return torch.bucketize(points, ends).view(count, tokens).T.contiguous()

    def route(scores: Tensor, count: int, *_: object) -> tuple[Tensor, Tensor] | None:
        if scores.dim() != 2 or scores.shape[1] != experts:
            return None
        with torch._C._DisableTorchDispatch():  # Inside a hollow kernel, the points would all be zero.
            chosen = choices(len(scores), count).clone()
        with inside_the_device():
            return scores.gather(1, chosen), chosen

    DEVICE.forced_routing = route
