"""The fastest layout that fits, among some `Candidates`.

A step lasts as long as its longest chain of passes and transfers. The chain that one layout's simulation finds is a
lower bound for every other layout, so a few simulations rule out nearly all. Where the layouts are few, all are
weighed, and the answer is exact. Elsewhere the search starts from balanced ones, and moves a layer at a time.
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from mcore_qwen35.planner.candidates import Candidates
from mcore_qwen35.planner.prediction import by_rank, passing_bytes, shortened
from mcore_qwen35.planner.programs import Schedule
from mcore_qwen35.planner.simulation import DURATIONS, simulation_of

# Any layout; those with no decoder layer beside `m` (or `L`, with MTP off); and the rest.
Kind = Literal["any", "bare", "shared"]
_SIMULATIONS = 8
_TIE = 1 - 1e-9
_HOPELESS = 1.02  # times the best so far: moving layers seldom gains as much


class Chains:
    """Those found so far in one schedule. At first, each is one rank's passes with the way to it and back."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = shortened(schedule)
        ranks, stages = np.arange(schedule.pp)[:, None], np.arange(schedule.stages)
        counts = np.zeros((schedule.pp, schedule.stages, DURATIONS))
        counts[..., :2] = ((stages % schedule.pp == ranks) * self.schedule.microbatches + (stages < ranks))[..., None]
        self._counts = counts.reshape(schedule.pp, -1)

    def lengths(self, durations: np.ndarray) -> np.ndarray:
        """Turns [layouts, durations] into [layouts, chains]."""
        return durations @ self._counts.T

    def add_longest(self, durations: np.ndarray) -> np.ndarray:
        chain = simulation_of(self.schedule).critical_path(durations.tolist())
        self._counts = np.vstack([self._counts, chain])
        return chain


class _Priced(NamedTuple):
    rows: np.ndarray
    durations: np.ndarray  # [rows, stages * DURATIONS]
    update: np.ndarray  # [rows]
    excess: np.ndarray  # [rows, ranks]: bytes above the limit

    def where(self, chosen: np.ndarray) -> "_Priced":
        return _Priced(*(values[chosen] for values in self))

    def joined(self, other: "_Priced") -> "_Priced":
        return _Priced(*map(np.concatenate, zip(self, other, strict=True)))

    @property
    def fitting(self) -> "_Priced":
        return self.where(self.excess.max(1) == 0)

    @property
    def overflow(self) -> np.ndarray:
        """Goes by the fullest rank, and among equals by the others."""
        return self.excess.max(1) + 1e-6 * np.sqrt((self.excess**2).mean(1))


class Found(NamedTuple):
    row: np.ndarray
    seconds: float  # of the shortened step; infinite if it doesn't fit


class Search:
    def __init__(self, candidates: Candidates, chains: Chains, limit: float, kind: Kind) -> None:
        self.candidates, self.chains, self.limit, self.kind = candidates, chains, limit, kind
        if candidates.are_few:
            self._start = self._price(candidates.every())
        else:
            start = self._price(
                candidates.balanced(candidates.head + (kind != "bare"), last_holds_one=kind == "shared")
            )
            self._start = start.joined(self._descend(start, lambda priced: priced.overflow, enough=0))

    @property
    def leanest(self) -> Found:
        return Found(self._start.rows[self._start.overflow.argmin()], math.inf)

    @property
    def fits(self) -> bool:
        return bool(len(self._start.fitting.rows))

    def fastest(self, to_beat: float) -> Found | None:
        """Returns None once it is plain that none comes near `to_beat`."""
        pool, best, are_few = self._start.fitting, self.leanest, self.candidates.are_few
        if not are_few and self._bounds(pool).min() < 2 * to_beat:
            pool = pool.joined(self._descend(pool, self._unevenness))
        bounds = self._bounds(pool)
        for _ in itertools.count() if are_few else range(_SIMULATIONS):
            if bounds[likeliest := bounds.argmin()] > _HOPELESS * to_beat:
                return None
            if bounds[likeliest] >= best.seconds * _TIE:
                break
            chain = self.chains.add_longest(pool.durations[likeliest])
            bounds = np.maximum(bounds, pool.durations @ chain + pool.update)
            if bounds[likeliest] < best.seconds * _TIE:
                best = Found(pool.rows[likeliest], bounds[likeliest])
                if not are_few:
                    pool = pool.where(bounds <= best.seconds).joined(self._neighbours(best.row).fitting)
                    bounds = self._bounds(pool)
        return best

    def _descend(self, start: _Priced, score: Callable[[_Priced], np.ndarray], enough: float = -1) -> _Priced:
        here, least = start, math.inf
        while len(start.rows) and (scores := score(start)).min() < least * _TIE:
            here, least = start.where(scores.argmin(0, keepdims=True)), scores.min()
            if least <= enough:
                break
            start = self._neighbours(here.rows[0])
        return here

    def _unevenness(self, priced: _Priced) -> np.ndarray:
        """This is nearly the longest chain. Unlike that, it falls when one of several equal chains shortens."""
        lengths = self.chains.lengths(priced.durations) + priced.update[:, None]
        longest = lengths.max(1)
        soft = longest * (1 + np.log(np.exp(64 * (lengths / longest[:, None] - 1)).sum(1)) / 64)
        return np.where(priced.excess.any(1), math.inf, soft)

    def _bounds(self, priced: _Priced) -> np.ndarray:
        return self.chains.lengths(priced.durations).max(1) + priced.update

    def _neighbours(self, row: np.ndarray) -> _Priced:
        return self._price(self.candidates.neighbours(row))

    def _price(self, rows: np.ndarray) -> _Priced:
        if self.kind != "any":
            rows = rows[(rows[:, self.candidates.head] == 0) == (self.kind == "bare")]
        stages, schedule = self.candidates.costs(rows), self.chains.schedule
        memory = by_rank(stages, schedule, "weights", "gradients", "optimizer") + passing_bytes(stages, schedule)
        durations = stages[..., :DURATIONS].reshape(len(rows), DURATIONS * schedule.stages)
        share = schedule.microbatches / self.candidates.schedule.microbatches
        return _Priced(
            rows, durations, by_rank(stages, schedule, "update").max(1) * share, (memory - self.limit).clip(0)
        )
