"""Layouts that differ only in each stage's number of decoder layers, as rows that are priced many at a time."""

import functools
import itertools
import math
import random
from dataclasses import replace

import numpy as np

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.costs.stages import Pricing, StageCost
from mcore_qwen35.planner.prediction import schedule_of

_FEW = 100_000  # layouts times layers
_MOST_MOVES = 128
_LAST_CHUNK_WEIGHTS = (1, 0.6, 1.4, 2, 3, 5, 10)


def are_few(layers: int, stages: int) -> bool:
    return math.comb(layers + stages - 1, layers) * layers <= _FEW


class Candidates:
    """`head` is the stage of `m`, or with none the last. No later stage holds a decoder layer."""

    def __init__(self, pricing: Pricing, vp: int, head: int, loss_stage: LossStage) -> None:
        self.pricing, self.schedule, self.head, self.loss_stage = pricing, schedule_of(pricing, vp), head, loss_stage
        self.layers, self.stages = pricing.run.architecture.num_layers, self.schedule.stages
        self.are_few = are_few(self.layers, head + 1)
        self._known = np.zeros((self.layers + 1) * (self.layers + 1 + self.stages), dtype=np.int32)
        self._costs = np.zeros((1, len(StageCost._fields)))
        self._random = random.Random(0)

    def placement(self, row: np.ndarray) -> Placement:
        drafter = "m" * self.pricing.run.placement.has_drafter
        letters = "|".join("t" * count + drafter * (index == self.head) for index, count in enumerate(row.tolist()))
        layout = Layout(tuple(f"E{letters}L".split("|")), self.schedule.pp)
        return replace(self.pricing.run.placement, layout=layout, mtp_loss_stage=self.loss_stage)

    def costs(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, stages, fields of StageCost]. A stage that many rows share is priced once."""
        index, span = np.arange(self.stages), self.layers + 1
        is_between = (index > 0) & (index < self.head)
        keys = np.where(is_between, rows.cumsum(1) - rows, span + index) * span + rows
        unknown = np.flatnonzero(self._known[keys] == 0)
        if len(unknown):
            new, found = dict(zip(keys.flat[unknown].tolist(), unknown.tolist(), strict=True)), []
            placement_of = functools.cache(lambda number: self.placement(rows[number]))
            for key, place in new.items():
                (start, count), (number, stage) = divmod(key, span), divmod(place, self.stages)
                if start < span:
                    found.append(self.pricing.between(start, count))
                else:
                    found.append(self.pricing.stage(placement_of(number), placement_of(number).stages[stage]))
            self._known[list(new)] = len(self._costs) + np.arange(len(new))
            self._costs = np.concatenate([self._costs, found])
        return self._costs[self._known[keys]]

    def every(self) -> np.ndarray:
        cuts = np.array(list(itertools.combinations_with_replacement(range(self.layers + 1), self.head)), dtype=int)
        return self._padded(np.diff(cuts, prepend=0, append=self.layers))

    def _padded(self, counts: np.ndarray) -> np.ndarray:
        return np.pad(counts, ((0, 0), (0, self.stages - counts.shape[1])))

    def balanced(self, holders: int, last_holds_one: bool) -> np.ndarray:
        """Puts the layers on the first `holders` stages so as to level ranks or chunks, rounded in several ways."""
        pp, vp, index = self.schedule.pp, self.schedule.vp, np.arange(self.stages)
        even = self._padded(np.diff(np.arange(holders + 1) * self.layers // holders)[None])
        beyond_layers = self.costs(even)[0, :, :2].sum(1) / self.pricing.layer_seconds - even[0]
        fixed = np.where((index == 0) | (index >= self.head), beyond_layers, 0)
        chunks = np.tile(np.bincount(index[:holders] % pp, minlength=pp).clip(min=1), vp)
        shares = [(np.tile(fixed.reshape(vp, pp).sum(0), vp) / chunks, 1 / chunks)]
        shares += [
            (fixed, np.where(index >= self.stages - pp, weight, 1.0)) for weight in _LAST_CHUNK_WEIGHTS if vp > 1
        ]
        counts = []
        for taken, weights in shares:
            levels = np.geomspace(1e-3, (self.layers + 1 + taken.max()) / weights.min(), 200)[:, None]
            rooms = (levels * weights - taken).clip(min=0)[:, :holders]
            above = max(1, int(np.searchsorted(totals := rooms.sum(1), self.layers)))
            part = (self.layers - totals[above - 1]) / max(totals[above] - totals[above - 1], 1e-9)
            ends = (rooms[above - 1] + max(part, 0) * (rooms[above] - rooms[above - 1])).cumsum()
            cuts = (ends[:-1] * self.layers / ends[-1] + np.linspace(0.05, 0.95, 7)[:, None]).astype(int)
            counts.append(np.diff(cuts.clip(max=self.layers - last_holds_one), prepend=0, append=self.layers))
        return self._padded(np.concatenate(counts))

    def neighbours(self, row: np.ndarray) -> np.ndarray:
        """Moves one layer from a stage to another, in every way, or in a sample of them where they are many."""
        stages = np.arange(self.head + 1)
        donors, takers = np.nonzero((row[stages] > 0)[:, None] & (stages[:, None] != stages))
        stride = math.ceil(len(donors) / _MOST_MOVES) or 1
        moves = np.arange(self._random.randrange(stride), len(donors), stride)
        rows = np.tile(row, (len(moves), 1))
        rows[np.arange(len(moves)), donors[moves]] -= 1
        rows[np.arange(len(moves)), takers[moves]] += 1
        return rows
