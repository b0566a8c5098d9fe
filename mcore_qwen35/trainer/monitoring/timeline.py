"""Times the passes: of every step for its busy share, and of one for the slowest stage and `output.trace`."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist

from mcore_qwen35.console import say
from mcore_qwen35.layout.schedule import chunk_order
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.runtime.clock import Clock
from mcore_qwen35.trainer.step import Trainer
from mcore_qwen35.weights.files import write_whole

TRACE = "trace.json"
_WARM_ITERATIONS = 2
_PASSES = {"forward-compute": False, "backward-compute": True}  # by the name of Megatron's timer: whether backward
_PAIRED = "passes"  # With the experts' exchanges overlapped, two stages' passes run as one.


class Event(NamedTuple):
    name: str
    pp_rank: int
    start: float
    end: float
    stage: int | None = None
    microbatch: int | None = None


class Timers:
    """In the place of Megatron's timers, which its schedules start and stop around each pass and blocking transfer."""

    def __init__(self, clock: Clock, only_passes: bool) -> None:
        self.clock, self.spans, self._only_passes = clock, list[tuple[str, Any, Any]](), only_passes
        self._started: dict[str, Any] = {}

    def __call__(self, name: str, **_: Any) -> Any:
        return SimpleNamespace(start=partial(self.start, name), stop=partial(self.stop, name))

    def start(self, name: str, **_: Any) -> None:
        if name in _PASSES or not self._only_passes:
            self._started[name] = self.clock.mark()

    def stop(self, name: str, **_: Any) -> None:
        if name in self._started:
            self.spans.append((name, self._started.pop(name), self.clock.mark()))

    @property
    def busy_seconds(self) -> float:
        """Ask after the step, whose losses the host has then waited for."""
        return sum(self.clock.between(start, end) for name, start, end in self.spans if name in _PASSES)


def iteration_to_measure(run: Run, done: int) -> int | None:
    """Returns the first of this launch that is warm, or the run's last."""
    later = (each for each in count(done + _WARM_ITERATIONS + 1) if each not in run.config.train.iterations_to_skip)
    return min(next(later), run.train_iters) if run.sizes.pp > 1 or run.config.output.trace else None


@contextlib.contextmanager
def timed(trainer: Trainer, group: dist.ProcessGroup, in_detail: bool) -> Iterator[Timers]:
    """All ranks put it around a step. `in_detail`, their clocks start together, and the first rank tells of it."""
    run = replace(trainer.run, sizes=trainer.run.sizes.after(trainer.consumed_samples))
    config = trainer.settings.transformer
    if in_detail:
        dist.barrier(group)
    config.timers = timers = Timers(Clock(trainer.pipeline.device), only_passes=not in_detail)
    timers.start("iteration")
    try:
        yield timers
    finally:
        config.timers = None
    timers.stop("iteration")
    if in_detail and trainer.iteration not in run.config.train.iterations_to_skip:
        _report(run, trainer, timers, group)


def _report(run: Run, trainer: Trainer, timers: Timers, group: dist.ProcessGroup) -> None:
    reports = group.rank() % (run.sizes.world // run.sizes.pp) == 0
    gathered: list[Any] | None = [None] * group.size() if group.rank() == 0 else None
    dist.gather_object(
        list(_events(trainer, timers, run.sizes.microbatches)) if reports else [], gathered, dst=0, group=group
    )
    if events := [event for some in gathered or () for event in some]:
        if run.sizes.pp > 1:
            say(f"In iteration {trainer.iteration}, {slowest(run, events)}")
        if run.config.output.trace:
            write_whole(run.output_dir / TRACE, json.dumps(_chrome_trace(run, events, trainer.iteration)))
            say(f"Wrote that iteration's timeline to {run.output_dir / TRACE}")


def _events(trainer: Trainer, timers: Timers, microbatches: int) -> Iterator[Event]:
    rank, stages = trainer.groups.pp.rank(), [stage.plan.index for stage in trainer.stages]
    order = len(stages), microbatches, trainer.settings.transformer.microbatch_group_size_per_vp_stage
    orders = {name: iter(chunk_order(*order, backward)) for name, backward in _PASSES.items()}
    names, *marks = zip(*timers.spans, strict=True)
    for name, start, end in zip(names, *map(timers.clock.seconds, marks), strict=True):
        if name in orders and trainer.settings.transformer.overlap_moe_expert_parallel_comm:
            yield Event(_PAIRED, rank, start, end)
        elif name in orders:
            chunk, microbatch = next(orders[name])
            yield Event(name.removesuffix("-compute"), rank, start, end, stages[chunk], microbatch)
        else:
            yield Event(name, rank, start, end)


def slowest(run: Run, events: list[Event]) -> str:
    by_stage, by_rank = Counter[int](), Counter[int]()
    for event in events:
        microseconds = round((event.end - event.start) * 1e6)
        if event.stage is not None:
            by_stage[event.stage] += microseconds
        by_rank[event.pp_rank] += microseconds * (event.stage is not None or event.name == _PAIRED)
    (rank, busy), whole = by_rank.most_common(1)[0], max(event.end for event in events) * 1e6
    busiest = f"PP rank {rank} was the busiest, for {busy / whole:.0%} of the time."
    if not by_stage:
        return busiest
    index, spent = by_stage.most_common(1)[0]
    return (
        f"the slowest stage was {index} ({run.placement.stages[index].describe()}), at "
        f"{spent / run.sizes.microbatches / 1e3:,.1f} ms a micro-batch: "
        f"{spent * len(by_stage) / by_stage.total():.2f} times the mean. {busiest}"
    )


def _chrome_trace(run: Run, events: list[Event], iteration: int) -> dict[str, Any]:
    names = [
        {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"PP rank {rank}"}}
        for rank in range(run.sizes.pp)
    ]
    spans = [
        {
            "name": event.name if event.stage is None else f"{event.name} of stage {event.stage}",
            "cat": "other" if event.stage is None else event.name,
            "ph": "X",
            "pid": event.pp_rank,
            "tid": 0,
            "ts": round(event.start * 1e6, 1),
            "dur": round((event.end - event.start) * 1e6, 1),
            "args": {} if event.stage is None else {"stage": event.stage, "microbatch": event.microbatch},
        }
        for event in sorted(events, key=lambda event: (event.pp_rank, event.start))
    ]
    return {"traceEvents": names + spans, "otherData": {"iteration": iteration, "layout": str(run.placement.layout)}}
