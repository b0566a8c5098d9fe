"""When each pass of a step begins and ends.

Which event waits for which doesn't depend on the costs. So a schedule is turned into a graph once, and each layout is
then one walk over it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mcore_qwen35.planner.programs import Pass, Schedule

# A stage's durations: its forward pass, its backward pass, and the transfer that follows each.
DURATIONS = 4


class Span(NamedTuple):
    of: Pass
    start: float
    end: float


class Simulation:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._instant = schedule, DURATIONS * schedule.stages
        # Event i + 1 ends a duration after the later of two earlier events. Event 0 is the start.
        self._events: list[tuple[int, int, int]] = []
        self._passes: dict[Pass, int] = {}
        self._posted: dict[Pass, int] = {}
        self._transfers: dict[Pass, int] = {}
        self._ends: list[int] = []
        ranks = [self._follow(rank) for rank in range(schedule.pp)]
        while ranks:
            progress = len(self._events) + len(self._posted)
            ranks = [rank for rank in ranks if next(rank, False)]
            assert not ranks or len(self._events) + len(self._posted) > progress, f"{schedule} deadlocks"
        functools.reduce(lambda one, other: self._add(one, other, self._instant), self._ends, 0)

    def _add(self, one: int, other: int, duration: int) -> int:
        self._events.append((one, other, duration))
        return len(self._events)

    def _follow(self, rank: int) -> Iterator[bool]:
        """Adds a rank's events, and yields whenever it must wait for another rank's."""
        now, transfers = 0, self._transfers
        for step in self.schedule.program(rank):
            if isinstance(step, Pass):
                source = self.schedule.source(step)
                while source and source not in transfers:
                    yield True
                duration = DURATIONS * step.stage + step.backward
                now = self._passes[step] = self._add(now, transfers[source] if source else now, duration)
                continue
            for made in step.posts:
                if made in self._posted:
                    transfers[made] = self._add(self._posted[made], now, DURATIONS * made.stage + 2 + made.backward)
                else:
                    self._posted[made] = now
            for made in step.waits:
                while made not in transfers:
                    yield True
                # A transfer that was posted just now can't end before now.
                follows = now in self._events[transfers[made] - 1][:2]
                now = transfers[made] if follows else self._add(now, transfers[made], self._instant)
        self._ends.append(now)

    def _times(self, durations: Sequence[float]) -> list[float]:
        lasts, times = [*durations, 0.0], [0.0]
        append = times.append
        for one, other, duration in self._events:
            first, second = times[one], times[other]
            append((first if first > second else second) + lasts[duration])
        return times

    def seconds(self, durations: Sequence[float]) -> float:
        return self._times(durations)[-1]

    def critical_path(self, durations: Sequence[float]) -> np.ndarray:
        """Counts how often each duration lies on the longest chain.

        With other durations, that chain is a lower bound.
        """
        times, counts, event = self._times(durations), [0] * (self._instant + 1), len(self._events)
        while event:
            one, other, duration = self._events[event - 1]
            counts[duration] += 1
            event = one if times[one] > times[other] else other
        return np.array(counts[:-1], dtype=float)

    def spans(self, durations: Sequence[float]) -> list[Span]:
        times = self._times(durations)
        return [
            Span(each, max(times[one], times[other]), times[event])
            for each, event in self._passes.items()
            for one, other, _ in [self._events[event - 1]]
        ]


@functools.lru_cache(maxsize=16)
def simulation_of(schedule: Schedule) -> Simulation:
    return Simulation(schedule)
