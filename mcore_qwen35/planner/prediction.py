"""A layout's step time, and each rank's memory."""

import functools
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.planner.costs.stages import Pricing, StageCost
from mcore_qwen35.planner.programs import Schedule
from mcore_qwen35.planner.simulation import DURATIONS, Span, simulation_of

MAX_STAGES = 256
MAX_PASSES = 2**19
_ENOUGH_PASSES = 1024
_FIELD = {name: index for index, name in enumerate(StageCost._fields)}


def schedule_of(pricing: Pricing, vp: int) -> Schedule:
    sizes, options = pricing.run.sizes, pricing.options
    if sizes.pp * vp > MAX_STAGES:
        raise UserError(
            f"The planner's limit is {MAX_STAGES} stages, and PP {sizes.pp} with VP {vp} has {sizes.pp * vp}."
        )
    paired = options.overlap_moe_expert_parallel_comm
    if vp == 1:
        return Schedule(sizes.pp, 1, sizes.microbatches, sizes.pp, False, paired and sizes.pp == 1)
    key = "megatron.microbatch_group_size_per_vp_stage"
    group = options.microbatch_group_size_per_vp_stage or choose_group_size(sizes.microbatches, sizes.pp)
    if not is_valid_group_size(group, sizes.microbatches, sizes.pp):
        raise UserError(f"{key} {group} leaves a group of fewer than PP ({sizes.pp}) micro-batches. Remove it.")
    overlap = pricing.costs.on_gpu and not options.batch_p2p_comm
    schedule = Schedule(
        sizes.pp,
        vp,
        sizes.microbatches,
        group,
        overlap if options.overlap_p2p_comm is None else options.overlap_p2p_comm,
        paired,
    )
    if 2 * schedule.stages * shortened(schedule).microbatches > MAX_PASSES:
        raise UserError(f"{key} {group} makes the simulation pass its limit of {MAX_PASSES:,} passes. Lower it.")
    return schedule


def shortened(schedule: Schedule, most: int = 64, groups: int = 3) -> Schedule:
    """A long step repeats itself, so whole groups of micro-batches are left out of its middle."""
    group = schedule.group_size
    enough = max(groups * group, min(most, _ENOUGH_PASSES // (2 * schedule.stages)))
    left_out = max(0, schedule.microbatches - enough) // group * group
    return replace(schedule, microbatches=schedule.microbatches - left_out)


@functools.lru_cache(maxsize=64)
def _in_flight(schedule: Schedule) -> np.ndarray:
    """Returns [ranks, moments, chunks + 1]: each chunk's micro-batches during a pass, and the chunk that runs."""
    moments = []
    for rank in range(schedule.pp):
        held, seen = [0] * schedule.vp, set()
        for stage, _, backward in schedule.passes(rank):
            chunk = stage // schedule.pp
            held[chunk] += not backward
            seen.add((*held, chunk))
            held[chunk] -= backward
        rows = np.array(sorted(seen))
        covered = (rows[:, None] <= rows).all(-1) & (rows[:, None, -1] == rows[:, -1])
        moments.append(rows[covered.sum(1) == 1])
    most = max(map(len, moments))
    return np.stack([np.resize(rows, (most, schedule.vp + 1)) for rows in moments])


def by_rank(stages: np.ndarray, schedule: Schedule, *fields: str) -> np.ndarray:
    """Sums some fields of [layouts, stages, fields of StageCost] over each rank's chunks, into [layouts, ranks]."""
    return sum(stages[..., _FIELD[name]] for name in fields).reshape(-1, schedule.vp, schedule.pp).sum(1)  # type: ignore[union-attr]


def passing_bytes(stages: np.ndarray, schedule: Schedule) -> np.ndarray:
    """Returns [layouts, ranks]: the most that a rank holds beyond its weights, gradients and optimizer state."""
    moments = _in_flight(shortened(schedule))
    kept, workspace = (
        stages[..., _FIELD[name]].reshape(-1, schedule.vp, schedule.pp).T for name in ("kept", "workspace")
    )
    during = moments[..., :-1].astype(float) @ kept + workspace[np.arange(schedule.pp)[:, None], moments[..., -1]]
    return np.maximum(during.max(1).T, by_rank(stages, schedule, "widening"))


@dataclass(frozen=True)
class RankPrediction:
    stages: tuple[StagePlan, ...]
    busy_seconds: float  # in forward and backward passes
    weights: int
    gradients: int
    optimizer: int
    activations: int
    copies: int  # counted in the first three

    @property
    def memory_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Prediction:
    placement: Placement
    schedule: Schedule
    stages: tuple[StageCost, ...]
    ranks: tuple[RankPrediction, ...]

    @property
    def memory_bytes(self) -> int:
        return max(rank.memory_bytes for rank in self.ranks)

    @functools.cached_property
    def step_seconds(self) -> float:
        schedule, short = self.schedule, shortened(self.schedule)
        seconds = simulation_of(short).seconds(self._durations)
        if left_out := schedule.microbatches - short.microbatches:
            shorter = replace(short, microbatches=short.microbatches - short.group_size)
            each = (seconds - simulation_of(shorter).seconds(self._durations)) / short.group_size
            seconds += left_out * max(each, *(rank.busy_seconds / schedule.microbatches for rank in self.ranks))
        return seconds + float(by_rank(np.array([self.stages]), schedule, "update").max())

    def letters_of(self, rank: int) -> str:
        """Returns a pipeline rank's chunks, written as a layout is."""
        layout = self.placement.layout
        return str(replace(layout, stages=layout.stages[rank :: layout.pp_size]))

    def timeline(self, microbatches: int) -> list[Span]:
        """Simulates the step, shortened to about that many micro-batches."""
        return simulation_of(shortened(self.schedule, microbatches, groups=2)).spans(self._durations)

    @property
    def _durations(self) -> list[float]:
        return [seconds for stage in self.stages for seconds in stage[:DURATIONS]]


def _with_unpaired_layers(pricing: Pricing, placement: Placement, schedule: Schedule) -> tuple[StageCost, ...]:
    """Stages are priced as if every layer had a partner to hide its exchanges. This adds back those that have none."""
    costs = [pricing.stage(placement, plan) for plan in placement.stages]
    if not pricing.hidden_exchange:
        return tuple(costs)
    layers = [len(plan.layers) + plan.has_mtp * placement.mtp_steps for plan in placement.stages]
    paired = np.zeros((len(costs), 2))
    for (ahead, behind), count in _pairs(schedule).items():
        paired[[ahead, behind], [0, 1]] += count * min(layers[ahead], layers[behind])
    exposed = pricing.hidden_exchange * (np.array(layers)[:, None] - paired / schedule.microbatches)
    return tuple(
        cost._replace(forward=cost.forward + forward, backward=cost.backward + backward)
        for cost, (forward, backward) in zip(costs, exposed.tolist(), strict=True)
    )


@functools.lru_cache(maxsize=64)
def _pairs(schedule: Schedule) -> Counter[tuple[int, int]]:
    """Counts how often one stage runs forward beside another that runs backward."""
    return Counter(
        (ahead.stage, behind.stage)
        for rank in range(schedule.pp * schedule.paired)
        for ahead, behind in zip(
            schedule.in_direction(rank, False)[schedule.warmup(rank) :], schedule.in_direction(rank, True), strict=False
        )
    )


def predict(pricing: Pricing, placement: Placement) -> Prediction:
    schedule = schedule_of(pricing, placement.layout.vp_size)
    costs = _with_unpaired_layers(pricing, placement, schedule)
    stages = np.array([costs])
    busy = by_rank(stages, schedule, "forward", "backward")[0] * schedule.microbatches
    weights, gradients, optimizer, copies = (
        by_rank(stages, schedule, name) for name in ("weights", "gradients", "optimizer", "copies")
    )
    sizes = np.concatenate([weights, gradients, optimizer, passing_bytes(stages, schedule), copies]).T.tolist()
    ranks = (
        RankPrediction(placement.stages_of(rank), float(busy[rank]), *map(round, sizes[rank]))
        for rank in range(schedule.pp)
    )
    return Prediction(placement, schedule, costs, tuple(ranks))
