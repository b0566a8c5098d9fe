"""Megatron's pipeline schedules, and a simulation of when each pass of a step begins and ends.

`Schedule` lists what each rank does: its passes, and its point-to-point calls between them. Which event waits for which
doesn't depend on the costs. So `Simulation` turns a schedule into a graph once, and each layout is one walk over it.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcore_qwen35.layout.schedule import chunk_order

# A stage's durations: its forward pass, its backward pass, its send forward and its send backward.
DURATIONS = 4


class Pass(NamedTuple):
    """One stage's forward or backward pass of one micro-batch. It also names the transfer of that pass's result."""

    stage: int
    microbatch: int
    backward: bool


class P2PCall(NamedTuple):
    """A rank posts some sends and receives, and waits for some. A transfer begins when both ranks have posted it."""

    posts: tuple[Pass, ...]
    waits: tuple[Pass, ...]


def _present(*transfers: Pass | None) -> tuple[Pass, ...]:
    return tuple(transfer for transfer in transfers if transfer)


def _blocking(*transfers: Pass | None) -> P2PCall:
    present = _present(*transfers)
    return P2PCall(posts=present, waits=present)


@dataclass(frozen=True)
class Schedule:
    """1F1B, which is interleaved where `vp` is above 1."""

    pp: int
    vp: int
    microbatches: int
    group_size: int  # `microbatch_group_size_per_vp_stage`
    overlap: bool  # `overlap_p2p_comm`
    paired: bool = False  # `overlap_moe_expert_parallel_comm`, which runs each forward pass beside a backward pass

    @property
    def stages(self) -> int:
        return self.pp * self.vp

    def warmup(self, rank: int) -> int:
        """Counts the forward passes before the steady phase, in which a backward pass follows each."""
        later_ranks = self.pp - rank - 1
        count = later_ranks if self.vp == 1 else 2 * later_ranks + (self.vp - 1) * self.group_size
        if self.paired:
            count += 1
        return min(count, self.vp * self.microbatches)

    def in_direction(self, rank: int, backward: bool) -> list[Pass]:
        """Returns a rank's forward passes or its backward passes, in order."""
        order = chunk_order(self.vp, self.microbatches, self.group_size, backward)
        return [Pass(chunk * self.pp + rank, microbatch, backward) for chunk, microbatch in order]

    def steady_pairs(self, rank: int) -> list[tuple[Pass, Pass]]:
        """Returns each forward pass of the steady phase, with the backward pass that follows it."""
        forwards = self.in_direction(rank, backward=False)[self.warmup(rank) :]
        return list(zip(forwards, self.in_direction(rank, backward=True), strict=False))

    def passes(self, rank: int) -> list[Pass]:
        """Returns all of a rank's passes, in order."""
        pairs = self.steady_pairs(rank)
        warmup = self.in_direction(rank, backward=False)[: self.warmup(rank)]
        steady = [each for pair in pairs for each in pair]
        cooldown = self.in_direction(rank, backward=True)[len(pairs) :]
        return warmup + steady + cooldown

    def source(self, of: Pass) -> Pass | None:
        """Returns the pass whose transfer `of` reads."""
        stage = of.stage + 1 if of.backward else of.stage - 1
        return Pass(stage, of.microbatch, of.backward) if 0 <= stage < self.stages else None

    def sent(self, by: Pass) -> Pass | None:
        """Returns the transfer of a pass's result, or None at the end of the pipeline."""
        end = 0 if by.backward else self.stages - 1
        return None if by.stage == end else by

    def program(self, rank: int) -> list[Pass | P2PCall]:
        """Returns all that a rank does in a step, in order."""
        return list(self._not_interleaved(rank) if self.vp == 1 else self._interleaved(rank))

    def _not_interleaved(self, rank: int) -> Iterator[Pass | P2PCall]:
        passes = self.passes(rank)
        has_steady_phase = self.warmup(rank) < self.microbatches
        yield _blocking(self.source(passes[0]))
        for this, following in zip(passes, [*passes[1:], None], strict=True):
            yield this
            received = self.source(following) if following else None
            if has_steady_phase and following and following.backward != this.backward:
                # While forward and backward passes alternate, a send and the next receive are one call.
                yield _blocking(self.sent(this), received)
            else:
                yield _blocking(self.sent(this))
                yield _blocking(received)

    def _receives(self, rank: int, backward: bool) -> list[Pass | None]:
        """Returns the receive that is posted before a rank's first pass in a direction, and then after each pass.

        That is the next pass's input, except on the rank where the ring closes. That rank receives whatever the rank
        at the far end has just made, a whole round of the ring later.
        """
        sender = (rank + 1 if backward else rank - 1) % self.pp
        closes_ring = rank == (self.pp - 1 if backward else 0)
        delay = self.pp if closes_ring else 0
        sent = [self.sent(each) for each in self.in_direction(sender, backward)]
        return [None] * delay + sent + [None]

    def _interleaved(self, rank: int) -> Iterator[Pass | P2PCall]:
        forwards = self.in_direction(rank, backward=False)
        backwards = self.in_direction(rank, backward=True)
        inputs = self._receives(rank, backward=False)
        gradients = self._receives(rank, backward=True)
        warmup = self.warmup(rank)
        steady = len(forwards) - warmup

        yield _blocking(inputs[0])
        for index in range(warmup):
            receives_gradient = steady > 0 and index == warmup - 1 and not self.overlap
            yield forwards[index]
            yield _blocking(self.sent(forwards[index]), inputs[index + 1], gradients[0] if receives_gradient else None)
        if not steady:
            yield _blocking(gradients[0])
        elif self.overlap:
            yield P2PCall(posts=_present(gradients[0]), waits=())

        # With overlap, a send is waited for only when the next in its direction is posted.
        pending_output: Pass | None = None
        pending_gradient: Pass | None = None
        for index in range(steady):
            forward = forwards[warmup + index]
            backward = backwards[index]
            forward_transfers = _present(self.sent(forward), inputs[warmup + index + 1])
            backward_transfers = _present(self.sent(backward), gradients[index + 1])
            if not self.overlap:
                yield from (forward, backward, _blocking(*forward_transfers, *backward_transfers))
                continue
            forward_call = P2PCall(posts=forward_transfers, waits=_present(pending_output))
            backward_call = P2PCall(posts=backward_transfers, waits=_present(pending_gradient))
            if self.paired:
                yield from (forward, backward, forward_call, backward_call)
            else:
                yield from (forward, forward_call, backward, backward_call)
            pending_output = self.sent(forward)
            pending_gradient = self.sent(backward)

        for index in range(steady, len(backwards)):
            yield backwards[index]
            yield _blocking(self.sent(backwards[index]), gradients[index + 1])


class Span(NamedTuple):
    of: Pass
    start: float
    end: float


def _pass_duration(of: Pass) -> int:
    """Returns the index of a pass's seconds among all of the stages' durations."""
    return DURATIONS * of.stage + (1 if of.backward else 0)


def _transfer_duration(of: Pass) -> int:
    return _pass_duration(of) + 2


class Simulation:
    """One step of a schedule as a graph of events. Its methods take `DURATIONS` seconds for each stage in turn."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._no_duration = DURATIONS * schedule.stages  # the index of an extra duration of zero
        # Event i + 1 is `_events[i]`: two earlier events, and the index of the duration that follows the later of them.
        # Event 0 is the start of the step.
        self._events: list[tuple[int, int, int]] = []
        self._pass_ends: dict[Pass, int] = {}
        self._first_posts: dict[Pass, int] = {}
        self._transfer_ends: dict[Pass, int] = {}
        self._rank_ends: list[int] = []

        running = [self._follow(rank) for rank in range(schedule.pp)]
        while running:
            progress = len(self._events) + len(self._first_posts)
            running = [rank for rank in running if next(rank, False)]
            assert not running or len(self._events) + len(self._first_posts) > progress, f"{schedule} deadlocks"

        # The last event is the end of the step.
        step_end = 0
        for rank_end in self._rank_ends:
            step_end = self._add(step_end, rank_end, self._no_duration)

    def _add(self, one: int, other: int, duration: int) -> int:
        self._events.append((one, other, duration))
        return len(self._events)

    def _follow(self, rank: int) -> Iterator[bool]:
        """Adds a rank's events, and yields whenever it must wait for another rank's."""
        now = 0
        for step in self.schedule.program(rank):
            if isinstance(step, Pass):
                source = self.schedule.source(step)
                while source and source not in self._transfer_ends:
                    yield True
                input_arrives = self._transfer_ends[source] if source else now
                now = self._add(now, input_arrives, _pass_duration(step))
                self._pass_ends[step] = now
                continue
            for transfer in step.posts:
                if transfer in self._first_posts:
                    first_post = self._first_posts[transfer]
                    self._transfer_ends[transfer] = self._add(first_post, now, _transfer_duration(transfer))
                else:
                    self._first_posts[transfer] = now
            for transfer in step.waits:
                while transfer not in self._transfer_ends:
                    yield True
                end = self._transfer_ends[transfer]
                # A transfer that was posted just now can't end before now, so the wait needs no event of its own.
                was_just_posted = now in self._events[end - 1][:2]
                now = end if was_just_posted else self._add(now, end, self._no_duration)
        self._rank_ends.append(now)

    def _times(self, durations: Sequence[float]) -> list[float]:
        """Returns the time of each event. The search spends most of its time here."""
        seconds = [*durations, 0.0]
        times = [0.0]
        for one, other, duration in self._events:
            first = times[one]
            second = times[other]
            times.append((first if first > second else second) + seconds[duration])
        return times

    def seconds(self, durations: Sequence[float]) -> float:
        """Returns the length of the step."""
        return self._times(durations)[-1]

    def critical_path(self, durations: Sequence[float]) -> np.ndarray:
        """Counts how often each duration lies on the longest chain of events.

        With any other durations, the length of that same chain is a lower bound of the step's.
        """
        times = self._times(durations)
        counts = [0] * (self._no_duration + 1)
        event = len(self._events)
        while event:
            one, other, duration = self._events[event - 1]
            counts[duration] += 1
            event = one if times[one] > times[other] else other
        return np.array(counts[:-1], dtype=float)

    def spans(self, durations: Sequence[float]) -> list[Span]:
        """Returns when each pass starts and ends."""
        times = self._times(durations)
        spans = []
        for each, event in self._pass_ends.items():
            one, other, _ = self._events[event - 1]
            spans.append(Span(each, start=max(times[one], times[other]), end=times[event]))
        return spans


@functools.lru_cache(maxsize=16)
def simulation_of(schedule: Schedule) -> Simulation:
    return Simulation(schedule)
