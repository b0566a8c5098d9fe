"""Where no layout fits: by how much, and which other settings would."""

from collections.abc import Callable, Iterator
from typing import Any

from mcore_qwen35.config.cluster_section import DEVICES
from mcore_qwen35.config.run import LAYOUT_KEY, Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.planning.costs.parts import Costs
from mcore_qwen35.planning.planner import USABLE, Planner
from mcore_qwen35.planning.prediction import Prediction

Changes = dict[str, Any]
CostsOf = Callable[[Run], Costs]
_MOST_CHANGES = 12
_MOST_OFFERED = 3
_WORLD, _PP = "cluster.world_size", "parallel.pipeline_model_parallel_size"


def in_units(size: float) -> str:
    return (
        f"{size / 2**30:,.1f} GiB"
        if size >= 2**30
        else f"{size / 2**20:,.1f} MiB"
        if size >= 2**20
        else f"{size:,.0f} bytes"
    )


def as_overrides(changes: Changes) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


def nothing_fits(planner: Planner, nearest: Prediction, costs_of: CostsOf, changed: Changes | None = None) -> UserError:
    """`changed` is what the planner's run already has that the user's doesn't."""
    run, limit, needed = planner.run, planner.limit, nearest.memory_bytes
    rank = next(number for number, held in enumerate(nearest.ranks) if held.memory_bytes == needed)
    device = run.config.cluster.device.name if run.config.cluster.device else planner.pricing.costs.device
    whose = (
        "cluster.memory_limit_gib" if run.config.cluster.memory_limit_gib else f"{USABLE:.0%} of a rank's on {device}"
    )
    ways = [
        f"{as_overrides((changed or {}) | changes)} ({in_units(size)})"
        for changes, size in _remedies(planner, nearest, costs_of)
    ]
    if not run.config.cluster.memory_limit_gib:
        larger = [name for name, other in DEVICES.items() if needed <= USABLE * other.memory_gib * 2**30]
        ways += [
            as_overrides((changed or {}) | {"cluster.device": name}) for name in larger[:1] if run.config.cluster.device
        ]
    advice = "Any one of these lines would make it fit:" + "".join(f"\n  {way}" for way in ways)
    if not ways:
        advice = (
            "No recomputation or parallel size closes that: raise cluster.memory_limit_gib, shorten data.seq_length, "
            "or train less of the model (train.trainable)."
        )
    return UserError(
        f'No layout fits at {run.sizes}. The nearest, "{nearest.placement.layout}", needs {in_units(needed)} on PP '
        f"rank {rank} ({in_units(nearest.ranks[rank].activations)} of it activations), which is "
        f"{in_units(needed - limit)} above the limit of {in_units(limit)} ({whose}).\n{advice}"
    )


def _remedies(planner: Planner, nearest: Prediction, costs_of: CostsOf) -> list[tuple[Changes, int]]:
    """Finds each change that is enough by itself. If none is, the one that saves most is kept, and so on."""
    kept: Changes = {}
    run, least = planner.run, nearest.memory_bytes
    for _ in range(_MOST_CHANGES):
        tried = []
        for changes in _changes(run):
            for attempt in (changes, changes | {_WORLD: 2 * run.sizes.world}):
                try:
                    other = run.varied({LAYOUT_KEY: "auto", _PP: run.sizes.pp} | attempt)
                    tried.append((Planner(other, costs_of(other)).leanest().memory_bytes, kept | attempt, other))
                    break
                except UserError:
                    continue
        if fitting := [
            (_with_layout(changes, planner.run), size) for size, changes, _ in tried if size <= planner.limit
        ]:
            return sorted(fitting, key=lambda found: found[0].get(_WORLD, 0))[:_MOST_OFFERED]
        if not tried or min(size for size, _, _ in tried) > 0.99 * least:
            break
        least, kept, run = min(tried, key=lambda found: found[0])
    return []


def _with_layout(changes: Changes, run: Run) -> Changes:
    """A written layout is for one PP."""
    return (
        changes | {LAYOUT_KEY: "auto"}
        if _PP in changes and run.config.parallel.pipeline_model_parallel_layout
        else changes
    )


def _changes(run: Run) -> Iterator[Changes]:
    sizes, asked = run.sizes, run.config.megatron
    if asked.get("recompute_granularity") != "full":
        yield {"megatron.recompute_granularity": "full"}
    if sizes.micro_batch > 1:
        yield {"train.micro_batch_size": 1}
    yield {"parallel.tensor_model_parallel_size": 2 * sizes.tp}
    if run.architecture.experts:
        yield {"parallel.expert_model_parallel_size": 2 * sizes.ep}
    if 2 * sizes.pp <= run.architecture.num_layers:
        yield {_PP: 2 * sizes.pp}
    yield {"parallel.context_parallel_size": 2 * sizes.cp}
    yield {_WORLD: 2 * sizes.world}
