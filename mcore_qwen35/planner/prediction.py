"""A layout's step time, and each rank's memory.

The search prices many layouts at once, so stages' costs are also held as arrays of [layouts, stages, StageCost fields].
"""

import functools
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.planner.costs.stages import Pricing, StageCost
from mcore_qwen35.planner.simulation import DURATIONS, Schedule, Span, simulation_of

MAX_STAGES = 256
MAX_PASSES = 2**19
_ENOUGH_PASSES = 1024
# Of a rank's bytes: the libraries' workspaces and the small tensors that no formula counts. A search fills memory to
# the limit, so an estimate that fell short would recommend a job that fails its rehearsal.
UNCOUNTED = 0.02
_FIELD = {name: index for index, name in enumerate(StageCost._fields)}


def schedule_of(pricing: Pricing, vp: int) -> Schedule:
    """Returns the schedule that Megatron would run with `vp` chunks on each rank."""
    pp = pricing.sizes.pp
    microbatches = pricing.sizes.microbatches
    options = pricing.options
    if pp * vp > MAX_STAGES:
        raise UserError(f"The planner's limit is {MAX_STAGES} stages, and PP {pp} with VP {vp} has {pp * vp}.")
    paired = options.overlap_moe_expert_parallel_comm
    if vp == 1:
        return Schedule(pp, 1, microbatches, group_size=pp, overlap=False, paired=paired and pp == 1)

    key = "megatron.microbatch_group_size_per_vp_stage"
    group_size = options.microbatch_group_size_per_vp_stage or choose_group_size(microbatches, pp)
    if not is_valid_group_size(group_size, microbatches, pp):
        raise UserError(f"{key} {group_size} leaves a group of fewer than PP ({pp}) micro-batches. Remove it.")
    overlap = options.overlap_p2p_comm
    if overlap is None:
        overlap = pricing.costs.on_gpu and not options.batch_p2p_comm
    schedule = Schedule(pp, vp, microbatches, group_size, overlap, paired)
    if 2 * schedule.stages * shortened(schedule).microbatches > MAX_PASSES:
        raise UserError(f"{key} {group_size} makes the simulation pass its limit of {MAX_PASSES:,} passes. Lower it.")
    return schedule


def shortened(schedule: Schedule, microbatches: int = 64, min_groups: int = 3) -> Schedule:
    """Returns the schedule with about that many micro-batches, or fewer in a deep pipeline.

    A long step repeats itself, so whole groups of micro-batches are left out of its middle.
    """
    group_size = schedule.group_size
    affordable = min(microbatches, _ENOUGH_PASSES // (2 * schedule.stages))
    enough = max(min_groups * group_size, affordable)
    groups_left_out = max(0, schedule.microbatches - enough) // group_size
    return replace(schedule, microbatches=schedule.microbatches - groups_left_out * group_size)


def _fullest_moments(schedule: Schedule, rank: int) -> np.ndarray:
    """Returns a row for each pass that may be the fullest: each chunk's micro-batches, then the running chunk."""
    in_flight = [0] * schedule.vp
    seen = set()
    for stage, _, backward in schedule.passes(rank):
        chunk = stage // schedule.pp
        if not backward:
            in_flight[chunk] += 1
        seen.add((*in_flight, chunk))
        if backward:
            in_flight[chunk] -= 1
    moments = np.array(sorted(seen))
    # A moment can't be the fullest if another, in which the same chunk runs, holds at least as much in every chunk.
    holds_no_more = (moments[:, None] <= moments).all(-1)
    runs_same_chunk = moments[:, None, -1] == moments[:, -1]
    covered_only_by_itself = (holds_no_more & runs_same_chunk).sum(1) == 1
    return moments[covered_only_by_itself]


@functools.lru_cache(maxsize=64)
def _in_flight(schedule: Schedule) -> np.ndarray:
    """Returns each rank's fullest moments as [ranks, moments, chunks + 1]. A rank that has fewer repeats them."""
    moments = [_fullest_moments(schedule, rank) for rank in range(schedule.pp)]
    most = max(map(len, moments))
    return np.stack([np.resize(rows, (most, schedule.vp + 1)) for rows in moments])


def _by_chunk(values: np.ndarray, schedule: Schedule) -> np.ndarray:
    """Turns [layouts, stages] into [layouts, chunks, ranks]."""
    return values.reshape(-1, schedule.vp, schedule.pp)


def by_rank(stages: np.ndarray, schedule: Schedule, *fields: str) -> np.ndarray:
    """Sums some fields of `StageCost` over each rank's chunks, into [layouts, ranks]."""
    by_stage = np.zeros(stages.shape[:-1])
    for name in fields:
        by_stage += stages[..., _FIELD[name]]
    return _by_chunk(by_stage, schedule).sum(1)


def activation_bytes(stages: np.ndarray, schedule: Schedule) -> np.ndarray:
    """Returns [layouts, ranks]: the most that a rank holds beyond its weights, gradients and optimizer state."""
    moments = _in_flight(shortened(schedule))
    in_flight = moments[..., :-1].astype(float)  # [ranks, moments, chunks]
    running_chunk = moments[..., -1]  # [ranks, moments]
    kept = _by_chunk(stages[..., _FIELD["kept"]], schedule).T  # [ranks, chunks, layouts]
    workspace = _by_chunk(stages[..., _FIELD["workspace"]], schedule).T
    ranks = np.arange(schedule.pp)[:, None]
    during_passes = in_flight @ kept + workspace[ranks, running_chunk]  # [ranks, moments, layouts]
    during_update = by_rank(stages, schedule, "upcast_gradients")
    counted = np.maximum(during_passes.max(1).T, during_update)
    state = by_rank(stages, schedule, "weights", "gradients", "optimizer")
    return counted + UNCOUNTED * (state + counted)


@dataclass(frozen=True)
class RankPrediction:
    """One pipeline rank's stages, time and bytes."""

    stages: tuple[StagePlan, ...]
    busy_seconds: float  # in forward and backward passes
    weights: int
    gradients: int
    optimizer: int
    activations: int
    copies: int  # of other stages' tables; counted in weights, gradients and optimizer

    @property
    def memory_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Prediction:
    """One layout's memory and time. The step is simulated only when its time is first read."""

    placement: Placement
    schedule: Schedule
    stages: tuple[StageCost, ...]
    ranks: tuple[RankPrediction, ...]

    @property
    def memory_bytes(self) -> int:
        """Returns the bytes of the fullest rank."""
        return max(rank.memory_bytes for rank in self.ranks)

    @functools.cached_property
    def step_seconds(self) -> float:
        short = shortened(self.schedule)
        seconds = simulation_of(short).seconds(self._durations)
        left_out = self.schedule.microbatches - short.microbatches
        if left_out:
            # Each takes as long as one of the last simulated group, and no less than the busiest rank needs for it.
            shorter = replace(short, microbatches=short.microbatches - short.group_size)
            last_group = seconds - simulation_of(shorter).seconds(self._durations)
            busiest = max(rank.busy_seconds for rank in self.ranks)
            seconds += left_out * max(last_group / short.group_size, busiest / self.schedule.microbatches)
        update = by_rank(np.array([self.stages]), self.schedule, "update").max()
        return seconds + float(update)

    def letters_of(self, rank: int) -> str:
        """Returns a pipeline rank's chunks, written as a layout is."""
        layout = self.placement.layout
        return str(replace(layout, stages=layout.stages[rank :: layout.pp_size]))

    def timeline(self, microbatches: int) -> list[Span]:
        """Simulates the step, shortened to about that many micro-batches."""
        return simulation_of(shortened(self.schedule, microbatches, min_groups=2)).spans(self._durations)

    @property
    def _durations(self) -> list[float]:
        return [seconds for stage in self.stages for seconds in stage[:DURATIONS]]


@functools.lru_cache(maxsize=64)
def _pairs(schedule: Schedule) -> Counter[tuple[int, int]]:
    """Counts how often one stage runs forward beside another that runs backward."""
    counts: Counter[tuple[int, int]] = Counter()
    if schedule.paired:
        for rank in range(schedule.pp):
            counts.update((forward.stage, backward.stage) for forward, backward in schedule.steady_pairs(rank))
    return counts


def _stage_costs(pricing: Pricing, placement: Placement, schedule: Schedule) -> tuple[StageCost, ...]:
    costs = [pricing.stage(placement, plan) for plan in placement.stages]
    if not pricing.hidden_all_to_all:
        return tuple(costs)

    # Stages are priced as if every layer had a partner that hides its all-to-all. Those that have none pay it here.
    layers = [len(plan.layers) + (placement.mtp_steps if plan.has_mtp else 0) for plan in placement.stages]
    paired_forward = [0] * len(costs)
    paired_backward = [0] * len(costs)
    for (forward_stage, backward_stage), count in _pairs(schedule).items():
        paired_layers = count * min(layers[forward_stage], layers[backward_stage])
        paired_forward[forward_stage] += paired_layers
        paired_backward[backward_stage] += paired_layers
    for index, cost in enumerate(costs):
        unpaired_forward = layers[index] - paired_forward[index] / schedule.microbatches
        unpaired_backward = layers[index] - paired_backward[index] / schedule.microbatches
        costs[index] = cost._replace(
            forward=cost.forward + pricing.hidden_all_to_all * unpaired_forward,
            backward=cost.backward + pricing.hidden_all_to_all * unpaired_backward,
        )
    return tuple(costs)


def predict(pricing: Pricing, placement: Placement) -> Prediction:
    schedule = schedule_of(pricing, placement.layout.vp_size)
    costs = _stage_costs(pricing, placement, schedule)
    stages = np.array([costs])

    def of_each_rank(*fields: str) -> list[float]:
        return by_rank(stages, schedule, *fields)[0].tolist()

    passes = of_each_rank("forward", "backward")
    weights = of_each_rank("weights")
    gradients = of_each_rank("gradients")
    optimizer = of_each_rank("optimizer")
    copies = of_each_rank("copies")
    activations = activation_bytes(stages, schedule)[0].tolist()
    ranks = tuple(
        RankPrediction(
            stages=placement.stages_of(rank),
            busy_seconds=passes[rank] * schedule.microbatches,
            weights=round(weights[rank]),
            gradients=round(gradients[rank]),
            optimizer=round(optimizer[rank]),
            activations=round(activations[rank]),
            copies=round(copies[rank]),
        )
        for rank in range(schedule.pp)
    )
    return Prediction(placement, schedule, costs, ranks)
