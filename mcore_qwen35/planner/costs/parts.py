"""What one micro-batch costs in each part of the model, on one rank and with nothing recomputed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mcore_qwen35.model.architecture.shapes import MIXERS
from mcore_qwen35.planner.costs.workload import Workload

# `mtp` is all of the head's steps. `both_losses` is the LM loss with theirs on `L`, and `mtp_loss` is theirs on `m`.
Part = Literal["embedding", "gdn", "attention", "mlp", "mtp", "lm_loss", "both_losses", "mtp_loss"]


class Cost(NamedTuple):
    forward: float  # seconds
    backward: float
    kept: float  # bytes from the forward pass to the backward pass, with the input and without the output
    workspace: float  # the most bytes beyond those during either pass


class Rates(NamedTuple):
    """Seconds for each byte, and for `update` each parameter."""

    send: float  # to the next pipeline rank
    replicas: float  # all-reduced between pipeline ranks
    gradients: float  # all-reduced over DP and CP
    expert_gradients: float
    update: float


@dataclass(frozen=True)
class Costs:
    work: Workload
    parts: dict[Part, Cost]
    rates: Rates
    source: Literal["estimated", "measured", "scaled"]
    device: str
    memory_bytes: float  # that the device has for one rank
    on_gpu: bool = True
    expert_exchange: float = 0.0  # the seconds of `mlp` in either direction that are all-to-all, where that is known

    def __str__(self) -> str:
        return {
            "estimated": f"estimates for {self.device}, not measurements",
            "measured": f"measured on {self.device}",
            "scaled": f"measured on {self.device} at other sizes, and scaled by estimates",
        }[self.source]


def parts_of(work: Workload) -> list[Part]:
    head: list[Part] = ["mtp", "both_losses", "mtp_loss"] if work.mtp_steps else []
    return ["embedding", *(MIXERS[kind] for kind in reversed(work.model.layer_types)), "mlp", "lm_loss", *head]


def in_turn(costs: Iterable[Cost]) -> Cost:
    """While a part runs, in either direction, those before it hold their activations and those after it hold none."""
    forward = backward = kept = peak = 0.0
    for cost in costs:
        forward, backward, kept = forward + cost.forward, backward + cost.backward, kept + cost.kept
        peak = max(peak, kept + cost.workspace)
    return Cost(forward, backward, kept, peak - kept)


def recomputed(cost: Cost, inputs: float) -> Cost:
    """It keeps only `inputs` bytes, and runs its forward pass again."""
    return Cost(cost.forward, cost.forward + cost.backward, inputs, cost.kept + cost.workspace)


def all_reduce_traffic(ranks: int) -> float:
    """Returns the bytes that each rank of a ring sends, for each byte reduced."""
    return 2 * (ranks - 1) / ranks
