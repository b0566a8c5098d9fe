"""The search over all that a config leaves open: parallel sizes, recomputation, micro-batch and optimizer memory.

Searching one job's layouts is slow, and pricing its perfect split is quick. So jobs are searched in the order of that
price, until none that is left could reach the list.
"""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.choices import (
    FULL_RECOMPUTE,
    MICRO_BATCH,
    SIZE_KEYS,
    WORLD,
    Changes,
    arithmetic_changes,
    is_given,
    left_open,
    optimizer_choices,
    recompute_choices,
)
from mcore_qwen35.planner.planner import Planner, loss_stages
from mcore_qwen35.planner.prediction import MAX_STAGES
from mcore_qwen35.planner.remedies import CostsOf, PlannedJob, nothing_fits
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run

LISTED = 5
_MOST = {"TP": 8, "CP": 64}
_MICRO_BATCHES = (2, 4, 8)
_MOST_SEARCHES = 24
# A job with other arithmetic, or with another optimizer, must take at most this share of the time of one without.
_WORTH_IT = 0.95
# Chunks take the perfect split's activations times about these: with few layers on the early ranks, and interleaved.
_SKEWED, _INTERLEAVED = 0.75, 1.6


class _Job(NamedTuple):
    """The figures are those of a perfect split, on the first rank."""

    seconds: float
    state: float
    activations: float
    changes: Changes
    planner: Planner

    def fits(self, activations: float) -> bool:
        return self.state + activations * self.activations <= self.planner.limit


class JobSearch:
    """`given` holds the changes that every job has. `sizes` names those of `SIZE_KEYS` that are searched."""

    def __init__(self, run: Run, costs_of: CostsOf, given: Changes, sizes: Sequence[str], vp: int | None) -> None:
        self.run, self.costs_of, self.given, self.sizes, self.vp = run, costs_of, given, sizes, vp
        self.world = given.get(WORLD, run.sizes.world)
        self._refusals: list[UserError] = []
        self._plain = list(filter(None, map(self._job, self._all_sizes(sizes))))
        if not self._plain:
            raise UserError(f"No TP, PP and EP work on {self.world} ranks. With the least of each: {self._refusals[0]}")

    def fastest(self, count: int = LISTED, to_beat: float = math.inf) -> list[PlannedJob]:
        """Returns the best job for each of the best parallel sizes, the fastest first."""
        ranked = self._rank(self._plain, count, to_beat, same_arithmetic=True)
        to_beat = min(to_beat, _WORTH_IT * ranked[0].best.step_seconds) if ranked else to_beat
        near = [job for job in self._plain if job.seconds * _WORTH_IT < to_beat]
        others = [
            self._job(job.changes | choice)
            for job in near
            if not job.fits(_INTERLEAVED)
            for choice in self._optimizers(job)
        ]
        others += [job for job in near if arithmetic_changes(self.run, {MICRO_BATCH: 2})]
        ranked += self._rank(list(filter(None, others)), max(1, count - len(ranked)), to_beat, same_arithmetic=False)
        return sorted(ranked, key=lambda each: each.best.step_seconds)[:count]

    def nothing_fits(self, costs_of: CostsOf) -> UserError:
        """Says how far off the leanest job is."""

        def leanest(job: _Job) -> _Job:
            for choice in (*self._optimizers(job)[-1:], left_open(self.run.config, FULL_RECOMPUTE)):
                job = self._job(job.changes | (choice or {})) or job
            return job

        jobs = sorted(map(leanest, self._plain), key=lambda job: job.state + job.activations)[:LISTED]
        job, nearest = min(((job, job.planner.leanest()) for job in jobs), key=lambda pair: pair[1].memory_bytes)
        ranks = f"{self.world} rank{'s' * (self.world > 1)}"
        return UserError(
            f"No TP, PP and EP fit on {ranks}, whatever else the config leaves open. "
            f"{nothing_fits(job.planner, nearest, costs_of, self._shown(job), self._on_more_ranks())}"
        )

    def _on_more_ranks(self) -> PlannedJob | None:
        for world in (2 * self.world, 4 * self.world, 8 * self.world):
            with contextlib.suppress(UserError):
                if found := JobSearch(
                    self.run, self.costs_of, self.given | {WORLD: world}, self.sizes, self.vp
                ).fastest(1):
                    changes, planner, best = found[0]
                    return PlannedJob(
                        {WORLD: world} | changes | {LAYOUT_KEY: str(best.placement.layout)}, planner, best
                    )
        return None

    def _shown(self, job: _Job) -> Changes:
        return job.changes | {key: value for key, value in self.given.items() if key != WORLD}

    def _all_sizes(self, names: Sequence[str]) -> Iterator[Changes]:
        model, sizes = self.run.architecture, self.run.sizes
        most = _MOST | {
            "PP": min(model.num_layers, MAX_STAGES),
            "EP": model.experts.num_experts if model.experts else 1,
        }
        choices = [
            [size for size in range(1, min(most[name], self.world) + 1) if self.world % size == 0]
            if name in names
            else [getattr(sizes, name.lower())]
            for name in SIZE_KEYS
        ]
        for number, chosen in enumerate(itertools.product(*choices)):
            tp, cp, pp, ep = chosen
            if not number or self.world % (pp * math.lcm(tp * cp, ep * sizes.etp)) == 0:
                yield {key: size for (name, key), size in zip(SIZE_KEYS.items(), chosen, strict=True) if name in names}

    def _optimizers(self, job: _Job) -> list[Changes]:
        choices = optimizer_choices(self.run) if job.planner.pricing.costs.on_gpu else []
        return list(filter(None, (left_open(self.run.config, choice) for choice in choices)))

    def _job(self, changes: Changes) -> _Job | None:
        try:
            run = self.run.varied(self.given | changes | ({LAYOUT_KEY: "auto"} if SIZE_KEYS["PP"] in changes else {}))
            planner = Planner(run, self.costs_of(run))
        except UserError as refusal:
            self._refusals.append(refusal)
            return None
        if (self.vp or 1) > 1 and not planner.can_interleave:
            self._refusals.append(UserError(f"Megatron can't interleave, as --vp {self.vp} asks."))
            return None
        if planner.pricing.options.overlap_moe_expert_parallel_comm and (
            run.sizes.ep == 1 or (run.sizes.pp > 1 and not planner.can_interleave)
        ):
            self._refusals.append(UserError("overlap_moe_expert_parallel_comm needs EP, and PP 1 or interleaving."))
            return None
        pp, microbatches = run.sizes.pp, run.sizes.microbatches
        whole = planner.placed(Layout.even(run.architecture.num_layers, 1, run.placement.has_drafter))
        cost, loss = planner.pricing.stage(whole, whole.stages[0]), planner.pricing.costs.parts["lm_loss"]
        slowest = max((cost.forward + cost.backward) / pp, loss.forward + loss.backward)
        seconds = slowest * (microbatches + (pp - 1) / (self.vp or planner.vps()[-1])) + cost.update / pp
        state = (cost.weights + cost.gradients + cost.optimizer) / pp
        return _Job(seconds, state, min(pp, microbatches) * cost.kept / pp, changes, planner)

    def _recomputing(self, job: _Job) -> Iterator[_Job]:
        """Yields the job, and then those that recompute ever more, until memory is no longer short."""
        choices = filter(None, (left_open(self.run.config, choice) for choice in recompute_choices(job.planner.run)))
        is_given_in_full = self.run.config.megatron.get("recompute_granularity") == "full"
        jobs = itertools.chain([job], (self._job(job.changes | each) for each in choices if not is_given_in_full))
        for each in filter(None, jobs):
            if each.fits(_SKEWED):
                yield each
            if each.fits(_INTERLEAVED) and each.planner.has_room(self.vp):
                return

    def _rank(self, jobs: list[_Job], count: int, to_beat: float, same_arithmetic: bool) -> list[PlannedJob]:
        found: dict[tuple[int, ...], PlannedJob] = {}
        order = itertools.count()
        # An entry with no iterator has yet to be given its recomputation and its micro-batch size.
        queue: list[tuple[float, int, _Job, Iterator[_Job] | None]] = []

        def queue_next(remaining: Iterator[_Job]) -> None:
            if job := next(remaining, None):
                heapq.heappush(queue, (job.seconds, next(order), job, remaining))

        for job in jobs:
            if job.fits(0):
                heapq.heappush(queue, (job.seconds * _WORTH_IT**2, next(order), job, None))
        searches = 0
        while queue and (searches < _MOST_SEARCHES or not found):
            seconds, _, job, remaining = heapq.heappop(queue)
            listed = sorted(each.best.step_seconds for each in found.values())[count - 1 : count]
            if seconds >= min([to_beat, *listed]):
                break
            if remaining is None:
                for start in self._micro_batches(job, same_arithmetic):
                    queue_next(self._recomputing(start))
                continue
            planner, sizes = job.planner, job.planner.run.sizes
            known = found.get(key := (sizes.tp, sizes.cp, sizes.pp, sizes.ep))
            if known and seconds >= 0.99 * known.best.step_seconds:
                continue
            queue_next(remaining)
            if planner.has_room(self.vp):
                searches += 1
                best = planner.search([self.vp] if self.vp else planner.vps(), loss_stages(planner.run))
                if best and planner.fits(best) and best.step_seconds < (known.best.step_seconds if known else to_beat):
                    found[key] = PlannedJob(self._shown(job), planner, best)
        return sorted(found.values(), key=lambda each: each.best.step_seconds)[:count]

    def _micro_batches(self, job: _Job, same_arithmetic: bool) -> Iterator[_Job]:
        """Yields the job with each larger micro-batch, for as long as that gains."""
        if same_arithmetic or any(key.startswith("optimizer.") for key in job.changes):
            yield job
        if is_given(self.run.config, MICRO_BATCH) or (
            same_arithmetic and arithmetic_changes(self.run, {MICRO_BATCH: 2})
        ):
            return
        for size in _MICRO_BATCHES:
            larger = self._job(job.changes | {MICRO_BATCH: size})
            if not larger or larger.seconds > 0.99 * job.seconds:
                return
            yield (job := larger)
