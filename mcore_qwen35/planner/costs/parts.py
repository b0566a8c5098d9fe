"""What one micro-batch costs in each part of the model, on one rank and with nothing recomputed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mcore_qwen35.model.architecture.shapes import MIXERS
from mcore_qwen35.planner.costs.constants import FITTED, Constants
from mcore_qwen35.planner.costs.workload import Workload

# `mtp` is all of the head's steps. `both_losses` is the LM loss with theirs on `L`, and `mtp_loss` is theirs on `m`.
Part = Literal["embedding", "gdn", "attention", "mlp", "mtp", "lm_loss", "both_losses", "mtp_loss"]


class Cost(NamedTuple):
    forward: float  # seconds
    backward: float
    kept: float  # bytes from the forward pass to the backward pass, with the input and without the output
    workspace: float  # the most bytes beyond those during either pass


class Rates(NamedTuple):
    """Seconds for each byte, except for `update`."""

    send: float  # to the next pipeline rank
    replicas: float  # all-reduced between pipeline ranks
    gradients: float  # all-reduced over DP and CP
    expert_gradients: float
    update: float  # the optimizer's seconds for each parameter


@dataclass(frozen=True)
class Costs:
    """Everything that the planner knows of one workload's speed and memory on one kind of device."""

    work: Workload
    parts: dict[Part, Cost]
    rates: Rates
    source: Literal["estimated", "measured", "scaled"]
    device: str
    memory_bytes: float  # that the device has for one rank
    on_gpu: bool = True
    expert_all_to_all: float = 0.0  # the seconds of it in each pass of `mlp`, where that is known
    launch_seconds: float = 0.0  # the host's time for a launch. Measured parts already hold it.
    peak_tflops: float | None = None
    constants: Constants = FITTED

    def __str__(self) -> str:
        return {
            "estimated": f"estimates for {self.device}, not measurements",
            "measured": f"measured on {self.device}",
            "scaled": f"measured on {self.device} at other sizes, and scaled by estimates",
        }[self.source]


def parts_of(work: Workload) -> list[Part]:
    mixers = [MIXERS[kind] for kind in reversed(work.model.layer_types)]
    parts: list[Part] = ["embedding", *mixers, "mlp", "lm_loss"]
    if work.mtp_steps:
        parts += ["mtp", "both_losses", "mtp_loss"]
    return parts


def memory_only(kept: float = 0, workspace: float = 0) -> Cost:
    return Cost(0, 0, kept, workspace)


def in_turn(costs: Iterable[Cost]) -> Cost:
    """Returns the cost of parts that run one after another.

    While a part runs, in either direction, those before it hold their activations and those after it hold none.
    """
    forward = 0.0
    backward = 0.0
    kept = 0.0
    peak = 0.0
    for cost in costs:
        forward += cost.forward
        backward += cost.backward
        kept += cost.kept
        peak = max(peak, kept + cost.workspace)
    return Cost(forward, backward, kept, peak - kept)


def recomputed(cost: Cost, input_bytes: float) -> Cost:
    """Returns the cost of a part that keeps only its input, and runs its forward pass again in its backward pass."""
    return Cost(cost.forward, cost.forward + cost.backward, input_bytes, cost.kept + cost.workspace)


def all_reduce_traffic(ranks: int) -> float:
    """Returns the bytes that each rank of a ring sends, for each byte reduced."""
    return 2 * (ranks - 1) / ranks
