"""Where no layout fits: by how much, and which other settings would."""

import json
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.choices import (
    MICRO_BATCH,
    SIZE_KEYS,
    WORLD,
    Changes,
    numerical_changes,
    optimizer_choices,
    recompute_choices,
)
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.planner.planner import USABLE, Planner
from mcore_qwen35.planner.prediction import MAX_STAGES, Prediction
from mcore_qwen35.trainer.config.cluster_section import DEVICES
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run

CostsOf = Callable[[Run], Costs]
_MOST_CHANGES = 12
_MOST_OFFERED = 3
_PP = SIZE_KEYS["PP"]


class PlannedJob(NamedTuple):
    """A variant of the user's run: its changes to the config, its own planner, and its best layout."""

    changes: Changes
    planner: Planner
    best: Prediction


def in_units(size: float) -> str:
    """Returns a number of bytes as text."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:,.1f} MiB"
    return f"{size:,.0f} bytes"


def as_overrides(changes: Changes) -> str:
    """Returns the changes as they are typed in a shell."""

    def typed(value: Any) -> str:
        if isinstance(value, list):
            return shlex.quote(f"[{','.join(value)}]")
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        return shlex.quote(str(value))

    return " ".join(f"{key}={typed(value)}" for key, value in changes.items())


def limit_in_words(planner: Planner) -> str:
    """Says what a rank's memory limit is, and where it comes from."""
    cluster = planner.run.config.cluster
    device = cluster.device.name if cluster.device else planner.pricing.costs.device
    origin = "cluster.memory_limit_gib" if cluster.memory_limit_gib else f"{USABLE:.0%} of a rank's on {device}"
    return f"the limit of {in_units(planner.limit)} ({origin})"


def _excess(planner: Planner, prediction: Prediction) -> str:
    needed = prediction.memory_bytes
    rank = next(number for number, held in enumerate(prediction.ranks) if held.memory_bytes == needed)
    return (
        f"needs {in_units(needed)} on PP rank {rank} ({in_units(prediction.ranks[rank].activations)} of it "
        f"activations), which is {in_units(needed - planner.limit)} above {limit_in_words(planner)}"
    )


def memory_warning(run: Run, costs_of: CostsOf) -> str | None:
    """Returns a warning if the run's own layout is predicted not to fit."""
    if len(run.placement.stages) > MAX_STAGES:
        return None
    planner = Planner(run, costs_of(run))
    if planner.fits(planner.as_written):
        return None
    return (
        f"warning: the job may not fit. By the planner's estimate it {_excess(planner, planner.as_written)}. "
        "`check --rehearse` counts it, and `plan` searches for a job that fits."
    )


def nothing_fits(
    planner: Planner,
    nearest: Prediction,
    costs_of: CostsOf,
    changed: Changes | None = None,
    on_more_ranks: PlannedJob | None = None,
) -> UserError:
    """Returns the error to raise where no layout fits. The arguments are those of `mends`."""
    return UserError(
        f'No layout fits at {planner.run.sizes}. The nearest, "{nearest.placement.layout}", '
        f"{_excess(planner, nearest)}.\n{mends(planner, nearest, costs_of, changed, on_more_ranks=on_more_ranks)}"
    )


def mends(
    planner: Planner,
    nearest: Prediction,
    costs_of: CostsOf,
    changed: Changes | None = None,
    margin: float = 0,
    on_more_ranks: PlannedJob | None = None,
) -> str:
    """Returns a message that lists overrides under which the job fits, the cheapest first.

    Args:
        planner: That of the job that doesn't fit.
        nearest: Its layout that comes nearest to fitting.
        costs_of: Gives the costs of each variant that is tried.
        changed: What the planner's run has that the user's config doesn't. Every line of overrides repeats it.
        margin: Bytes that a rank needs beyond the planner's estimate.
        on_more_ranks: A job on more ranks, from a search of its own. It replaces those that would be found here, which
            would keep the lean settings in `changed`.
    """
    run = planner.run
    changed = changed or {}
    jobs = [job._replace(changes=changed | job.changes) for job in _search(planner, nearest, costs_of, margin)]
    if on_more_ranks:
        jobs = [job for job in jobs if job.planner.run.sizes.world == run.sizes.world]
        jobs.append(on_more_ranks)

    lines = []
    for job in jobs:
        reasons = dict.fromkeys(numerical_changes(run, job.changes).values())
        marks = "".join(f"; {why}" for why in reasons)
        memory = in_units(job.best.memory_bytes + margin)
        lines.append(f"{as_overrides(job.changes)} ({memory}, {job.best.step_seconds:.3g} s a step{marks})")
    if run.config.cluster.device and not run.config.cluster.memory_limit_gib:
        needed = nearest.memory_bytes + margin
        large_enough = [name for name, device in DEVICES.items() if needed <= USABLE * device.memory_gib * 2**30]
        if large_enough:
            lines.append(as_overrides(changed | {"cluster.device": large_enough[0]}))
    if not lines:
        return (
            "No recomputation or parallel size closes that: raise cluster.memory_limit_gib, shorten data.seq_length, "
            "or train less of the model (train.trainable)."
        )
    heading = "By the planner's estimates, any one of these lines would make it fit, the cheapest first:"
    return "\n  ".join([heading, *lines])


def _search(planner: Planner, nearest: Prediction, costs_of: CostsOf, margin: float) -> list[PlannedJob]:
    """Finds each change that is enough by itself. If none is, it keeps the one that saves most, and looks again."""
    limit = planner.limit - margin
    leanest = PlannedJob({}, planner, nearest)
    for _ in range(_MOST_CHANGES):
        tried = []
        for changes in _changes(leanest.planner.run, planner.pricing.costs.on_gpu):
            job = _try(leanest, changes, costs_of, limit)
            if job:
                tried.append(job)
        fitting = [_with_layout(job, planner.run) for job in tried if job.planner.fits(job.best)]
        if fitting:
            return _cheapest(fitting, planner.run)
        leaner = min(tried, key=lambda job: job.best.memory_bytes, default=None)
        if not leaner or leaner.best.memory_bytes > 0.99 * leanest.best.memory_bytes:
            break
        leanest = leaner
    return []


def _try(job: PlannedJob, changes: Changes, costs_of: CostsOf, limit: float) -> PlannedJob | None:
    """Returns the job with the changes and its leanest layout; on twice the ranks, if it is refused on its own."""
    run = job.planner.run
    for attempt in (changes, changes | {WORLD: 2 * run.sizes.world}):
        try:
            varied = run.varied({LAYOUT_KEY: "auto", _PP: run.sizes.pp} | attempt)
            planner = Planner(varied, costs_of(varied))
            planner.limit = limit
            return PlannedJob(job.changes | attempt, planner, planner.leanest())
        except UserError:
            continue
    return None


def _cheapest(jobs: list[PlannedJob], run: Run) -> list[PlannedJob]:
    """Fewer GPUs come first, then the same numerics, then speed. Of jobs that change the same keys, one is offered."""

    def price(job: PlannedJob) -> tuple[int, bool, float]:
        return job.planner.run.sizes.world, bool(numerical_changes(run, job.changes)), job.best.step_seconds

    by_keys: dict[frozenset[str], PlannedJob] = {}
    for job in sorted(jobs, key=price):
        by_keys.setdefault(frozenset(job.changes) - {LAYOUT_KEY}, job)
    return list(by_keys.values())[:_MOST_OFFERED]


def _with_layout(job: PlannedJob, run: Run) -> PlannedJob:
    """Adds the job's layout to its changes, unless the run's own layout fits too and is about as fast."""
    if LAYOUT_KEY in run.open_keys:
        return job
    changes, planner, best = job
    own_layout = run.placement.layout
    if planner.run.sizes.pp == run.sizes.pp and (own_layout.vp_size == 1 or planner.can_interleave):
        own = planner.predict(own_layout, run.placement.mtp_loss_stage)
        if changes and planner.fits(own) and own.step_seconds < 1.03 * best.step_seconds:
            return PlannedJob(changes, planner, own)
    return PlannedJob(changes | {LAYOUT_KEY: str(best.placement.layout)}, planner, best)


def _changes(run: Run, on_gpu: bool) -> Iterator[Changes]:
    """Yields each single change that may save memory."""
    sizes = run.sizes
    megatron = run.config.megatron
    yield {}  # Another layout may be enough.
    recomputes_all = megatron.get("recompute_granularity") == "full" and megatron.get("recompute_method") != "block"
    if not recomputes_all:
        given = [f"megatron.{key}" for key in megatron if key.startswith("recompute_")]
        for choice in recompute_choices(run):
            cleared = {name: None for name in given if name not in choice}
            yield choice | cleared
    if on_gpu:
        yield from optimizer_choices(run.config)
    if sizes.micro_batch > 1:
        yield {MICRO_BATCH: 1}
    yield {SIZE_KEYS["TP"]: 2 * sizes.tp}
    if run.architecture.experts:
        yield {SIZE_KEYS["EP"]: 2 * sizes.ep}
    if 2 * sizes.pp <= run.architecture.num_layers:
        yield {_PP: 2 * sizes.pp}
    yield {SIZE_KEYS["CP"]: 2 * sizes.cp}
    yield {WORLD: 2 * sizes.world}
