"""The best TP, PP and EP for a world size."""

import itertools
from typing import NamedTuple

from mcore_qwen35.config.run import LAYOUT_KEY, Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.planning.planner import MOST_VP, Planner, loss_stages
from mcore_qwen35.planning.prediction import MAX_STAGES, Prediction
from mcore_qwen35.planning.remedies import Changes, CostsOf, nothing_fits

SIZE_KEYS = {
    "TP": "parallel.tensor_model_parallel_size",
    "PP": "parallel.pipeline_model_parallel_size",
    "EP": "parallel.expert_model_parallel_size",
}
_LISTED = 5
_MOST_TP = 8


class Ranked(NamedTuple):
    changes: Changes
    planner: Planner
    best: Prediction


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def rank_sizes(run: Run, world: int, costs_of: CostsOf, also: Changes) -> list[Ranked]:
    """Returns the fastest first. The search ends where not even a perfect split could reach the list."""
    experts = run.architecture.experts.num_experts if run.architecture.experts else 1
    deepest = min(run.architecture.num_layers, MAX_STAGES)
    options, refusals = [], []
    for sizes in itertools.product(_divisors(world, _MOST_TP), _divisors(world, deepest), _divisors(experts, world)):
        changes = dict(zip(SIZE_KEYS.values(), sizes, strict=True)) | also
        try:
            other = run.varied(changes | {"cluster.world_size": world, LAYOUT_KEY: "auto"})
            options.append((changes, planner := Planner(other, costs_of(other)), *_at_best(planner)))
        except UserError as refusal:
            refusals.append(refusal)
    if not options:
        raise UserError(f"No TP, PP and EP work on {world} ranks. With each at 1: {refusals[0]}")
    ranked: list[Ranked] = []
    for changes, planner, seconds, memory in sorted(options, key=lambda option: option[2]):
        if len(ranked) == _LISTED and seconds >= ranked[-1].best.step_seconds:
            break
        if memory <= planner.limit and planner.fits(planner.leanest()):
            best = planner.search(planner.vps(), loss_stages(planner.run))
            assert best
            ranked = sorted([*ranked, Ranked(changes, planner, best)], key=lambda each: each.best.step_seconds)[
                :_LISTED
            ]
    if not ranked:
        leanest = [
            (changes, planner, planner.leanest())
            for changes, planner, _, _ in sorted(options, key=lambda option: option[3])[:_LISTED]
        ]
        changes, planner, nearest = min(leanest, key=lambda found: found[2].memory_bytes)
        raise UserError(f"No TP, PP and EP fit on {world} ranks. {nothing_fits(planner, nearest, costs_of, changes)}")
    return ranked


def _at_best(planner: Planner) -> tuple[float, float]:
    """Returns the seconds and bytes of a perfect split. The ranks hold half of PP's micro-batches, on average."""
    run, pp, microbatches = planner.run, planner.run.sizes.pp, planner.run.sizes.microbatches
    whole = planner.placed(Layout.even(run.architecture.num_layers, 1, run.placement.has_drafter))
    cost, loss = planner.pricing.stage(whole, whole.stages[0]), planner.pricing.costs.parts["lm_loss"]
    slowest = max((cost.forward + cost.backward) / pp, loss.forward + loss.backward)
    seconds = slowest * (microbatches + (pp - 1) / min(MOST_VP, planner.vps()[-1])) + cost.update / pp
    in_flight = min(pp, microbatches) / 2 * max(0.0, cost.kept - 2 * loss.kept)
    return seconds, (cost.weights + cost.gradients + cost.optimizer + in_flight) / pp
