"""Routes tokens by their places alone, so that each expert gets a known share of them."""

import functools

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, inside_the_device


def force_routing(experts: int, expert_ranks: int, imbalance: float = 1.0) -> None:
    """From now on the first of the ranks' experts get `imbalance` times the mean, and the others share the rest."""
    local = experts // expert_ranks
    loads = [imbalance] * local + [(expert_ranks - imbalance) / max(1, expert_ranks - 1)] * (experts - local)
    ends = torch.tensor(loads, dtype=torch.float64).cumsum(0) / sum(loads)

    @functools.cache
    def choices(tokens: int, count: int) -> Tensor:
        """A token's choices lie too far apart for two to fall on one expert."""
        places = (torch.arange(count * tokens, dtype=torch.float64) + 0.5) / (count * tokens)
        return torch.bucketize(places, ends).view(count, tokens).T.contiguous()

    def route(scores: Tensor, count: int, *_: object) -> tuple[Tensor, Tensor] | None:
        if scores.dim() != 2 or scores.shape[1] != experts:
            return None
        with torch._C._DisableTorchDispatch():  # Inside a hollow kernel, the places would all be zero.
            chosen = choices(len(scores), count).clone()
        with inside_the_device():
            return scores.gather(1, chosen), chosen

    DEVICE.forced_routing = route
