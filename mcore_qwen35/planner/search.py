"""The fastest layout that fits, among layouts that differ only in each stage's number of decoder layers.

Such a layout is a row of layer counts, one for each stage, and rows are priced many at a time.

A step lasts as long as its longest chain of passes and transfers. The chain that one layout's simulation finds is a
lower bound for every other layout, so a few simulations rule out nearly all. Where the layouts are few, all are
weighed, and the answer is exact. Elsewhere the search starts from balanced layouts, and moves a layer at a time.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.costs.stages import Pricing, StageCost
from mcore_qwen35.planner.prediction import activation_bytes, by_rank, schedule_of, shortened
from mcore_qwen35.planner.simulation import DURATIONS, Schedule, simulation_of

# Whether the stage of `m` (or of `L`, with MTP off) may hold decoder layers, holds none, or holds some.
Kind = Literal["any", "bare", "shared"]

_FEW = 100_000  # layouts times layers
_MOST_MOVES = 128
_LAST_CHUNK_WEIGHTS = (1, 0.6, 1.4, 2, 3, 5, 10)  # the time of a rank's last chunk, over that of each of its others
_SIMULATIONS = 8  # in a search that isn't exact
_TIE = 1 - 1e-9
_HOPELESS = 1.02  # times the best so far: moving layers seldom gains as much
_SHARPNESS = 64  # of the soft maximum over chains


def are_few(layers: int, stages: int) -> bool:
    """Returns whether every way to share the layers among the stages can be tried."""
    return math.comb(layers + stages - 1, layers) * layers <= _FEW


class Candidates:
    """Makes and prices rows of layer counts.

    Args:
        head: The stage of `m`, or without a drafter the last stage. No later stage holds a decoder layer.
    """

    def __init__(self, pricing: Pricing, vp: int, head: int, loss_stage: LossStage) -> None:
        self.pricing = pricing
        self.head = head
        self.loss_stage = loss_stage
        self.schedule = schedule_of(pricing, vp)
        self.layers = pricing.architecture.num_layers
        self.stages = self.schedule.stages
        self.are_few = are_few(self.layers, head + 1)
        self._random = random.Random(0)
        # The stages that have been priced, and for each key of a stage its row among them. Row 0 stands for none.
        self._priced = np.zeros((1, len(StageCost._fields)))
        self._priced_row = np.zeros((self.layers + 1) * (self.layers + 1 + self.stages), dtype=np.int32)

    def placement(self, row: np.ndarray) -> Placement:
        stages = ["t" * count for count in row.tolist()]
        stages[0] = "E" + stages[0]
        if self.pricing.placement.has_drafter:
            stages[self.head] += "m"
        stages[-1] += "L"
        layout = Layout(tuple(stages), self.schedule.pp)
        return replace(self.pricing.placement, layout=layout, mtp_loss_stage=self.loss_stage)

    def costs(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, stages, fields of StageCost]. A stage that many rows share is priced once."""
        # A stage's key is made of its position and its layer count. The position of a middle stage is its first layer,
        # and that of any other is its index, numbered on from the last layer.
        base = self.layers + 1
        index = np.arange(self.stages)
        is_middle = (index > 0) & (index < self.head)
        first_layers = rows.cumsum(1) - rows
        keys = np.where(is_middle, first_layers, base + index) * base + rows
        self._price_new_stages(rows, keys)
        return self._priced[self._priced_row[keys]]

    def _price_new_stages(self, rows: np.ndarray, keys: np.ndarray) -> None:
        unpriced = np.flatnonzero(self._priced_row[keys] == 0)
        if not len(unpriced):
            return

        @functools.cache
        def placement_of(row_number: int) -> Placement:
            return self.placement(rows[row_number])

        base = self.layers + 1
        flat_index_of_key = dict(zip(keys.flat[unpriced].tolist(), unpriced.tolist(), strict=True))
        costs = []
        for key, flat_index in flat_index_of_key.items():
            position, count = divmod(key, base)
            if position < base:
                costs.append(self.pricing.middle_stage(position, count))
            else:
                row_number, stage = divmod(flat_index, self.stages)
                placement = placement_of(row_number)
                costs.append(self.pricing.stage(placement, placement.stages[stage]))
        self._priced_row[list(flat_index_of_key)] = len(self._priced) + np.arange(len(costs))
        self._priced = np.concatenate([self._priced, costs])

    def every(self) -> np.ndarray:
        cuts = itertools.combinations_with_replacement(range(self.layers + 1), self.head)
        return self._rows_from_cuts(np.array(list(cuts), dtype=int))

    def _rows_from_cuts(self, cuts: np.ndarray) -> np.ndarray:
        """Turns the layers at which one stage ends and the next begins into rows. Later stages get no layer."""
        counts = np.diff(cuts, prepend=0, append=self.layers)
        return np.pad(counts, ((0, 0), (0, self.stages - counts.shape[1])))

    def balanced(self, holders: int, last_holds_one: bool) -> np.ndarray:
        """Returns rows that level the ranks' or the chunks' time, each rounded in several ways.

        Args:
            holders: How many stages, from the first, may hold decoder layers.
            last_holds_one: Whether the last of those must hold a layer.
        """
        pp = self.schedule.pp
        vp = self.schedule.vp
        index = np.arange(self.stages)

        # What the first stage and those from `head` on do beside their decoder layers, in layers' worth of time.
        even_cuts = np.arange(1, holders) * self.layers // holders
        even = self._rows_from_cuts(even_cuts[None])
        pass_seconds = self.costs(even)[0, :, :2].sum(1)
        beyond_layers = pass_seconds / self.pricing.layer_seconds - even[0]
        fixed_load = np.where((index == 0) | (index >= self.head), beyond_layers, 0)

        # To level the ranks, a rank's fixed load is spread over those of its chunks that hold layers.
        chunks_on_rank = np.tile(np.bincount(index[:holders] % pp, minlength=pp).clip(min=1), vp)
        rank_load = np.tile(fixed_load.reshape(vp, pp).sum(0), vp)
        targets = [(rank_load / chunks_on_rank, 1 / chunks_on_rank)]
        if vp > 1:
            is_last_chunk = index >= self.stages - pp
            targets += [(fixed_load, np.where(is_last_chunk, weight, 1.0)) for weight in _LAST_CHUNK_WEIGHTS]

        roundings = np.linspace(0.05, 0.95, 7)[:, None]
        last_cut = self.layers - 1 if last_holds_one else self.layers
        rows = []
        for load, weights in targets:
            cuts = (self._level_cuts(load, weights, holders) + roundings).astype(int)
            rows.append(self._rows_from_cuts(cuts.clip(max=last_cut)))
        return np.concatenate(rows)

    def _level_cuts(self, fixed_load: np.ndarray, weights: np.ndarray, holders: int) -> np.ndarray:
        """Returns fractional cuts by water-filling: each stage gets layers until its load is `level * weight`."""
        highest_level = (self.layers + 1 + fixed_load.max()) / weights.min()
        levels = np.geomspace(1e-3, highest_level, 200)[:, None]
        room = (levels * weights - fixed_load).clip(min=0)[:, :holders]  # [levels, stages]
        total_room = room.sum(1)
        # Interpolate between the two levels on either side of the one that holds all of the layers.
        above = max(1, int(np.searchsorted(total_room, self.layers)))
        below = above - 1
        fraction = (self.layers - total_room[below]) / max(total_room[above] - total_room[below], 1e-9)
        counts = room[below] + max(fraction, 0) * (room[above] - room[below])
        ends = counts.cumsum()
        return ends[:-1] * self.layers / ends[-1]

    def neighbours(self, row: np.ndarray) -> np.ndarray:
        """Moves one layer from a stage to another, in every way, or in a sample of them where they are many."""
        stages = np.arange(self.head + 1)
        has_layers = row[stages] > 0
        is_another_stage = stages[:, None] != stages
        donors, takers = np.nonzero(has_layers[:, None] & is_another_stage)
        stride = max(1, math.ceil(len(donors) / _MOST_MOVES))
        moves = np.arange(self._random.randrange(stride), len(donors), stride)
        rows = np.tile(row, (len(moves), 1))
        rows[np.arange(len(moves)), donors[moves]] -= 1
        rows[np.arange(len(moves)), takers[moves]] += 1
        return rows


class Chains:
    """The chains of events that have been found in one schedule, each as how often it holds each duration."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = shortened(schedule)
        # At first there is one for each rank: all of its passes, and one micro-batch's way to it and back.
        ranks = np.arange(schedule.pp)[:, None]
        stages = np.arange(schedule.stages)
        own_passes = np.where(stages % schedule.pp == ranks, self.schedule.microbatches, 0)
        passes_on_the_way = np.where(stages < ranks, 1, 0)
        counts = np.zeros((schedule.pp, schedule.stages, DURATIONS))
        counts[..., :2] = (own_passes + passes_on_the_way)[..., None]  # forward and backward
        self._counts = counts.reshape(schedule.pp, -1)

    def lengths(self, durations: np.ndarray) -> np.ndarray:
        """Turns [layouts, durations] into [layouts, chains]."""
        return durations @ self._counts.T

    def add_longest(self, durations: np.ndarray) -> np.ndarray:
        """Simulates one layout, and keeps and returns its longest chain."""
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
        """Returns the excess of each row's fullest rank. The other ranks' excess breaks ties."""
        return self.excess.max(1) + 1e-6 * np.sqrt((self.excess**2).mean(1))


class Found(NamedTuple):
    row: np.ndarray
    seconds: float  # of the shortened step; infinite if it doesn't fit


class Search:
    """The search among one set of candidates, for a `limit` of bytes on each rank."""

    def __init__(self, candidates: Candidates, chains: Chains, limit: float, kind: Kind) -> None:
        self.candidates = candidates
        self.chains = chains
        self.limit = limit
        self.kind = kind
        if candidates.are_few:
            self._start = self._price(candidates.every())
        else:
            holders = candidates.head if kind == "bare" else candidates.head + 1
            balanced = self._price(candidates.balanced(holders, last_holds_one=kind == "shared"))
            if kind == "any" and candidates.head:  # Moving one layer at a time may never empty the stage of `m`.
                balanced = balanced.joined(self._price(candidates.balanced(candidates.head, last_holds_one=False)))
            leanest = self._descend(balanced, lambda priced: priced.overflow, enough=0)
            self._start = balanced.joined(leanest)

    @property
    def leanest(self) -> Found:
        return Found(self._start.rows[self._start.overflow.argmin()], math.inf)

    @property
    def fits(self) -> bool:
        return len(self._start.fitting.rows) > 0

    def fastest(self, to_beat: float) -> Found | None:
        """Returns the fastest row that fits, or None once it is plain that none comes near `to_beat` seconds."""
        is_exact = self.candidates.are_few
        pool = self._start.fitting
        if not is_exact and self._lower_bounds(pool).min() < 2 * to_beat:
            pool = pool.joined(self._descend(pool, self._soft_longest_chain))
        bounds = self._lower_bounds(pool)

        best = self.leanest
        simulations = itertools.count() if is_exact else range(_SIMULATIONS)
        for _ in simulations:
            likeliest = bounds.argmin()
            if bounds[likeliest] > _HOPELESS * to_beat:
                return None
            if bounds[likeliest] >= best.seconds * _TIE:
                break
            # The new chain makes this row's bound exact, and raises the others'.
            chain = self.chains.add_longest(pool.durations[likeliest])
            bounds = np.maximum(bounds, pool.durations @ chain + pool.update)
            if bounds[likeliest] < best.seconds * _TIE:
                best = Found(pool.rows[likeliest], bounds[likeliest])
                if not is_exact:
                    pool = pool.where(bounds <= best.seconds).joined(self._neighbours(best.row).fitting)
                    bounds = self._lower_bounds(pool)
        return best

    def _descend(self, start: _Priced, score: Callable[[_Priced], np.ndarray], enough: float = -1) -> _Priced:
        """Moves from the best of `start` to its best neighbour, until the score stops falling or is low enough."""
        best = start
        best_score = math.inf
        choices = start
        while len(choices.rows):
            scores = score(choices)
            improves = scores.min() < best_score * _TIE
            if not improves:
                break
            best = choices.where(scores.argmin(0, keepdims=True))
            best_score = scores.min()
            if best_score <= enough:
                break
            choices = self._neighbours(best.rows[0])
        return best

    def _soft_longest_chain(self, priced: _Priced) -> np.ndarray:
        """Returns a soft maximum over the chains. Unlike the maximum, it falls when one of several equals shortens."""
        lengths = self.chains.lengths(priced.durations) + priced.update[:, None]
        longest = lengths.max(1)
        below_longest = lengths / longest[:, None] - 1
        log_sum = np.log(np.exp(_SHARPNESS * below_longest).sum(1))
        soft_maximum = longest * (1 + log_sum / _SHARPNESS)
        return np.where(priced.excess.any(1), math.inf, soft_maximum)

    def _lower_bounds(self, priced: _Priced) -> np.ndarray:
        return self.chains.lengths(priced.durations).max(1) + priced.update

    def _neighbours(self, row: np.ndarray) -> _Priced:
        return self._price(self.candidates.neighbours(row))

    def _price(self, rows: np.ndarray) -> _Priced:
        """Prices those of the rows that are of this search's kind."""
        if self.kind == "bare":
            rows = rows[rows[:, self.candidates.head] == 0]
        elif self.kind == "shared":
            rows = rows[rows[:, self.candidates.head] != 0]
        schedule = self.chains.schedule
        stages = self.candidates.costs(rows)
        durations = stages[..., :DURATIONS].reshape(len(rows), DURATIONS * schedule.stages)
        # The chains are those of a shortened step, so it bears only its share of the update.
        share = schedule.microbatches / self.candidates.schedule.microbatches
        update = by_rank(stages, schedule, "update").max(1) * share
        memory = by_rank(stages, schedule, "weights", "gradients", "optimizer") + activation_bytes(stages, schedule)
        return _Priced(rows, durations, update, excess=(memory - self.limit).clip(0))
