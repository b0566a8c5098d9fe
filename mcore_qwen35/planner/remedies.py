"""Where no layout fits: by how much, and which other settings would."""

import contextlib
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
    arithmetic_changes,
    left_open,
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
    changes: Changes
    planner: Planner
    best: Prediction


def in_units(size: float) -> str:
    return (
        f"{size / 2**30:,.1f} GiB"
        if size >= 2**30
        else f"{size / 2**20:,.1f} MiB"
        if size >= 2**20
        else f"{size:,.0f} bytes"
    )


def as_overrides(changes: Changes) -> str:
    """Returns them as they are typed in a shell."""

    def typed(value: Any) -> str:
        if isinstance(value, list):
            return shlex.quote(f"[{','.join(value)}]")
        return json.dumps(value) if value is None or isinstance(value, bool) else shlex.quote(str(value))

    return " ".join(f"{key}={typed(value)}" for key, value in changes.items())


def limit_in_words(planner: Planner) -> str:
    cluster = planner.run.config.cluster
    device = cluster.device.name if cluster.device else planner.pricing.costs.device
    whose = "cluster.memory_limit_gib" if cluster.memory_limit_gib else f"{USABLE:.0%} of a rank's on {device}"
    return f"the limit of {in_units(planner.limit)} ({whose})"


def _excess(planner: Planner, prediction: Prediction) -> str:
    needed = prediction.memory_bytes
    rank = next(number for number, held in enumerate(prediction.ranks) if held.memory_bytes == needed)
    return (
        f"needs {in_units(needed)} on PP rank {rank} ({in_units(prediction.ranks[rank].activations)} of it "
        f"activations), which is {in_units(needed - planner.limit)} above {limit_in_words(planner)}"
    )


def memory_warning(run: Run, costs_of: CostsOf) -> str | None:
    if len(run.placement.stages) > MAX_STAGES or (planner := Planner(run, costs_of(run))).fits(planner.as_written):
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
    """`changed` is what the planner's run already has that the user's doesn't."""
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
    """Lists overrides under which the job fits with `margin` bytes to spare, the cheapest first.

    `on_more_ranks` comes from a search of its own, and replaces those that would keep the planner's lean settings.
    """
    run, ways = planner.run, []
    found = [
        mend._replace(changes=(changed or {}) | mend.changes) for mend in _search(planner, nearest, costs_of, margin)
    ]
    if on_more_ranks:
        found = [*(mend for mend in found if mend.planner.run.sizes.world == run.sizes.world), on_more_ranks]
    for changes, _, best in found:
        marks = "".join(f"; {why}" for why in dict.fromkeys(arithmetic_changes(run, changes).values()))
        memory = in_units(best.memory_bytes + margin)
        ways.append(f"{as_overrides(changes)} ({memory}, {best.step_seconds:.3g} s a step{marks})")
    if run.config.cluster.device and not run.config.cluster.memory_limit_gib:
        needed = nearest.memory_bytes + margin
        larger = [name for name, other in DEVICES.items() if needed <= USABLE * other.memory_gib * 2**30]
        ways += [as_overrides((changed or {}) | {"cluster.device": name}) for name in larger[:1]]
    if not ways:
        return (
            "No recomputation or parallel size closes that: raise cluster.memory_limit_gib, shorten data.seq_length, "
            "or train less of the model (train.trainable)."
        )
    return "By the planner's estimates, any one of these lines would make it fit, the cheapest first:" + "".join(
        f"\n  {way}" for way in ways
    )


def _search(planner: Planner, nearest: Prediction, costs_of: CostsOf, margin: float) -> list[PlannedJob]:
    """Finds each change that is enough by itself. If none is, the one that saves most is kept, and so on."""
    kept: Changes = {}
    run, least = planner.run, nearest.memory_bytes
    for _ in range(_MOST_CHANGES):
        tried = []
        for changes in _changes(run, planner.pricing.costs.on_gpu):
            for attempt in (changes, changes | {WORLD: 2 * run.sizes.world}):
                with contextlib.suppress(UserError):
                    other = run.varied({LAYOUT_KEY: "auto", _PP: run.sizes.pp} | attempt)
                    (each := Planner(other, costs_of(other))).limit = planner.limit - margin
                    tried.append(PlannedJob(kept | attempt, each, each.leanest()))
                    break
        if fitting := [_with_layout(mend, planner.run) for mend in tried if mend.planner.fits(mend.best)]:
            return _cheapest(fitting, planner.run)
        if not tried or min(mend.best.memory_bytes for mend in tried) > 0.99 * least:
            break
        kept, each, best = min(tried, key=lambda mend: mend.best.memory_bytes)
        run, least = each.run, best.memory_bytes
    return []


def _cheapest(found: list[PlannedJob], run: Run) -> list[PlannedJob]:
    """Fewer GPUs come first, then the same arithmetic, then speed. Of several counts of layers, one is offered."""
    by_keys: dict[frozenset[str], PlannedJob] = {}
    for mend in sorted(
        found,
        key=lambda each: (
            each.planner.run.sizes.world,
            bool(arithmetic_changes(run, each.changes)),
            each.best.step_seconds,
        ),
    ):
        by_keys.setdefault(frozenset(mend.changes) - {LAYOUT_KEY}, mend)
    return list(by_keys.values())[:_MOST_OFFERED]


def _with_layout(mend: PlannedJob, run: Run) -> PlannedJob:
    """The run keeps its layout if that fits, and is about as fast as the one found."""
    changes, planner, best = mend
    if LAYOUT_KEY in run.open_keys:
        return mend
    if planner.run.sizes.pp == run.sizes.pp and (run.placement.layout.vp_size == 1 or planner.can_interleave):
        own = planner.predict(run.placement.layout, run.placement.mtp_loss_stage)
        if changes and planner.fits(own) and own.step_seconds < 1.03 * best.step_seconds:
            return PlannedJob(changes, planner, own)
    return PlannedJob(changes | {LAYOUT_KEY: str(best.placement.layout)}, planner, best)


def _changes(run: Run, on_gpu: bool) -> Iterator[Changes]:
    sizes, asked = run.sizes, run.config.megatron
    yield {}  # Another layout may be enough.
    is_partial = asked.get("recompute_granularity") != "full" or asked.get("recompute_method") == "block"
    for choice in recompute_choices(run) if is_partial else ():
        others = [name for key in asked if key.startswith("recompute_") and (name := f"megatron.{key}") not in choice]
        yield choice | dict.fromkeys(others)
    yield from filter(None, (left_open(run.config, choice) for choice in optimizer_choices(run) if on_gpu))
    if sizes.micro_batch > 1:
        yield {MICRO_BATCH: 1}
    yield {SIZE_KEYS["TP"]: 2 * sizes.tp}
    if run.architecture.experts:
        yield {SIZE_KEYS["EP"]: 2 * sizes.ep}
    if 2 * sizes.pp <= run.architecture.num_layers:
        yield {_PP: 2 * sizes.pp}
    yield {SIZE_KEYS["CP"]: 2 * sizes.cp}
    yield {WORLD: 2 * sizes.world}
