"""Times the passes: of every step for its busy share, and of one for the slowest stage and `output.trace`."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist

from mcore_qwen35.console import say
from mcore_qwen35.layout import Placement
from mcore_qwen35.layout.schedule import chunk_order
from mcore_qwen35.trainer.config.sizes import Sizes
from mcore_qwen35.trainer.runtime.clock import Clock
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.files import write_whole

TRACE = "trace.json"
# The names of Megatron's timers around a pass.
_FORWARD = "forward-compute"
_BACKWARD = "backward-compute"
_PASSES = (_FORWARD, _BACKWARD)
_PAIRED = "passes"  # With the experts' all-to-alls overlapped, two stages' passes run as one.


class Event(NamedTuple):
    name: str
    pp_rank: int
    start: float
    end: float
    stage: int | None = None
    microbatch: int | None = None


class Timers:
    """Stands in for Megatron's timers, which its schedules start and stop around each pass and blocking transfer."""

    def __init__(self, clock: Clock, only_passes: bool) -> None:
        self.clock = clock
        self.spans: list[tuple[str, Any, Any]] = []  # a name, and the clock's marks at its start and its end
        self._only_passes = only_passes
        self._started: dict[str, Any] = {}

    def __call__(self, name: str, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(start=partial(self.start, name), stop=partial(self.stop, name))

    def start(self, name: str, **_: Any) -> None:
        if name in _PASSES or not self._only_passes:
            self._started[name] = self.clock.mark()

    def stop(self, name: str, **_: Any) -> None:
        if name in self._started:
            self.spans.append((name, self._started.pop(name), self.clock.mark()))

    @property
    def busy_seconds(self) -> float:
        """The time in forward and backward passes. Read it after the step, when the host has waited for the losses."""
        return sum(self.clock.between(start, end) for name, start, end in self.spans if name in _PASSES)


@contextlib.contextmanager
def timed(trainer: Trainer, group: dist.ProcessGroup, in_detail: bool) -> Iterator[Timers]:
    """All ranks put it around a step. With `in_detail`, their clocks start together, and the first rank reports."""
    sizes = trainer.run.sizes.after(trainer.consumed_samples)
    config = trainer.settings.transformer
    if in_detail:
        dist.barrier(group)
    timers = Timers(Clock(trainer.pipeline.device), only_passes=not in_detail)
    config.timers = timers
    timers.start("iteration")
    try:
        yield timers
    finally:
        config.timers = None
    timers.stop("iteration")
    if in_detail and trainer.iteration not in trainer.run.config.train.iterations_to_skip:
        _report(trainer, sizes, timers, group)


def _report(trainer: Trainer, sizes: Sizes, timers: Timers, group: dist.ProcessGroup) -> None:
    is_first_of_its_pp_rank = group.rank() % (sizes.world // sizes.pp) == 0
    own_events = list(_events(trainer, timers, sizes.microbatches)) if is_first_of_its_pp_rank else []
    by_rank: list[Any] = [None] * group.size()
    dist.gather_object(own_events, by_rank if group.rank() == 0 else None, dst=0, group=group)
    if group.rank() != 0:
        return
    events = [event for of_rank in by_rank for event in of_rank]
    run = trainer.run
    if sizes.pp > 1:
        say(f"In iteration {trainer.iteration}, {_slowest(events, run.placement, sizes.microbatches)}")
    if run.config.output.trace:
        trace = _chrome_trace(events, run.placement, sizes.pp, trainer.iteration)
        write_whole(run.output_dir / TRACE, json.dumps(trace))
        say(f"Wrote that iteration's timeline to {run.output_dir / TRACE}")


def _events(trainer: Trainer, timers: Timers, microbatches: int) -> Iterator[Event]:
    """Megatron's timers don't say which chunk or micro-batch a pass was of. The schedule's order does."""
    config = trainer.settings.transformer
    rank = trainer.groups.pp.rank()
    stages = [stage.plan.index for stage in trainer.stages]
    group_size = config.microbatch_group_size_per_vp_stage
    orders = {name: iter(chunk_order(len(stages), microbatches, group_size, name == _BACKWARD)) for name in _PASSES}
    names, start_marks, end_marks = zip(*timers.spans, strict=True)
    starts = timers.clock.seconds(start_marks)
    ends = timers.clock.seconds(end_marks)
    for name, start, end in zip(names, starts, ends, strict=True):
        if name not in _PASSES:
            yield Event(name, rank, start, end)
        elif config.overlap_moe_expert_parallel_comm:
            yield Event(_PAIRED, rank, start, end)
        else:
            chunk, microbatch = next(orders[name])
            yield Event(name.removesuffix("-compute"), rank, start, end, stages[chunk], microbatch)


def _slowest(events: list[Event], placement: Placement, microbatches: int) -> str:
    by_stage: Counter[int] = Counter()
    by_rank: Counter[int] = Counter()
    for event in events:
        microseconds = round((event.end - event.start) * 1e6)
        if event.stage is not None:
            by_stage[event.stage] += microseconds
        is_pass = event.stage is not None or event.name == _PAIRED
        by_rank[event.pp_rank] += microseconds if is_pass else 0
    rank, busy = by_rank.most_common(1)[0]
    whole = max(event.end for event in events) * 1e6
    busiest = f"PP rank {rank} was the busiest, for {busy / whole:.0%} of the time."
    if not by_stage:
        return busiest
    index, spent = by_stage.most_common(1)[0]
    return (
        f"the slowest stage was {index} ({placement.stages[index].describe()}), at "
        f"{spent / microbatches / 1e3:,.1f} ms a micro-batch: "
        f"{spent * len(by_stage) / by_stage.total():.2f} times the mean. {busiest}"
    )


def _chrome_trace(events: list[Event], placement: Placement, pp_size: int, iteration: int) -> dict[str, Any]:
    names = [
        {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"PP rank {rank}"}} for rank in range(pp_size)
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
    return {"traceEvents": names + spans, "otherData": {"iteration": iteration, "layout": str(placement.layout)}}
