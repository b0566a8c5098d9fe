"""The head of a plan's report: the job to run, its speed and its cost, and the same on other numbers of GPUs."""

from collections.abc import Iterator, Sequence
from typing import Any

from mcore_qwen35.planner.choices import Changes, numerical_changes
from mcore_qwen35.planner.fast_settings import FastSettings
from mcore_qwen35.planner.fewest_gpus import winners
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import PlannedJob, as_overrides, in_units
from mcore_qwen35.planner.report import Table, all_choices, job_as_json
from mcore_qwen35.planner.throughput import Throughput, throughput_of

_LAUNCH_BOUND = 1.5


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _with_range(value: float, unit: str, speed: Throughput) -> str:
    if not speed.time_range:
        return f"{_rounded(value)} {unit}"
    low, high = speed.time_range
    return f"{_rounded(value)} {unit} ({_rounded(low * value)} to {_rounded(high * value)})"


def recommendation(
    planner: Planner, best: Prediction, choices: Changes, fast: FastSettings | None, title: str
) -> Iterator[str]:
    """Yields the lines that say what to run, and what that will take."""
    speed = throughput_of(planner, best)
    work = planner.pricing.costs.work
    yield f"{title}: {as_overrides(choices)}"
    for reason in dict.fromkeys(numerical_changes(planner.run, choices).values()):
        yield f"  That changes the numerics: {reason}."
    mfu = f", MFU {speed.mfu:.1%}" if speed.mfu else ""
    yield f"  A step takes {_with_range(best.step_seconds, 's', speed)}: {speed.tokens_per_second:,.0f} tokens/s{mfu}."
    if speed.hours is None or speed.gpu_hours is None:
        yield f"  A billion tokens take {_with_range(speed.gpu_hours_per_billion_tokens, 'GPU-hours', speed)}."
    else:
        hours = _with_range(speed.hours, "hours", speed)
        yield f"  {speed.iterations:,} steps take {hours}, or {_with_range(speed.gpu_hours, 'GPU-hours', speed)}."
    routing = f", if the busiest EP rank has {work.imbalance:g} times the mean load" if work.imbalance > 1 else ""
    verdict = "" if planner.fits(best) else " That doesn't fit."
    yield f"  The fullest rank holds {in_units(best.memory_bytes)}{routing}.{verdict}"
    if planner.pricing.host_slowdown > _LAUNCH_BOUND:
        yield (
            f"  The GPUs wait for the host's launches, which make a layer {planner.pricing.host_slowdown:.1f} times as "
            "slow. That figure is rough. A larger micro-batch or CUDA graphs would help."
        )
    if fast:
        yield f"  With Megatron's fast settings, {fast.prediction.step_seconds:.3g} s: {as_overrides(fast.changes)}"
        yield f"  Those need {'; '.join(fast.needs)}."
    if speed.time_range:
        yield "  Four in five published runs lie within such a range of their prediction. Some took twice as long."
    yield ""


def by_gpus_as_text(jobs: Sequence[PlannedJob]) -> Iterator[str | Table]:
    best = winners(jobs)
    # Unless the config gives the batch, it grows with the GPUs, and so does the run.
    are_equally_long = len({job.planner.run.sizes.global_batch for job in jobs}) == 1
    rows = []
    for job in jobs:
        speed = throughput_of(job.planner, job.best)
        sizes = job.planner.run.sizes
        mark = "*" if numerical_changes(job.planner.run, job.changes) else ""
        whole_run = (speed.hours, speed.gpu_hours) if are_equally_long else (None, None)
        figures = (speed.tokens_per_second, *whole_run, speed.gpu_hours_per_billion_tokens)
        shown = [_rounded(figure) if figure else "" for figure in figures]
        titles = ", ".join(title for title, winner in best.items() if winner is job)
        rows.append((f"{sizes.world}{mark}", sizes.global_batch, *shown, titles))
    yield Table(("GPUs", "Batch", "Tokens/s", "Hours", "GPU-hours", "GPU-hours for 1e9 tokens", ""), rows)
    if any(numerical_changes(job.planner.run, job.changes) for job in jobs):
        yield "* It changes the numerics, by its micro-batch or its bf16 moments."
    for title in ("cheapest", "fastest"):
        job = best[title]
        yield f"The {title}: {as_overrides(all_choices(job.changes, job.best.placement))}"
    yield ""


def by_gpus_as_json(jobs: Sequence[PlannedJob]) -> dict[str, Any]:
    return {
        "by_gpus": [{"world_size": job.planner.run.sizes.world, **job_as_json(job)} for job in jobs],
        **{f"{title}_gpus": job.planner.run.sizes.world for title, job in winners(jobs).items()},
    }
