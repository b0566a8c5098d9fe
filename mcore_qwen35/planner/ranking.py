"""The search over all that a config leaves open: parallel sizes, recomputation, micro-batch and optimizer memory.

Searching one job's layouts is slow, and pricing its perfect split is quick. So jobs are searched in the order of that
price, until none that is left could reach the list.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.choices import (
    FULL_RECOMPUTE,
    MICRO_BATCH,
    SIZE_KEYS,
    WORLD,
    Changes,
    is_given,
    left_open,
    numerical_changes,
    optimizer_choices,
    recompute_choices,
)
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import MAX_STAGES
from mcore_qwen35.planner.remedies import CostsOf, PlannedJob, nothing_fits
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run

LISTED = 5
_MOST_TP = 8
_MOST_CP = 64
_MICRO_BATCHES = (2, 4, 8)
_MOST_SEARCHES = 24
# A job with other numerics, or with another optimizer, must take at most this share of the time of one without.
_WORTH_IT = 0.95
# A real layout's activations, over the perfect split's: with few layers on the early ranks, and when interleaved.
_SKEWED = 0.75
_INTERLEAVED = 1.6


class _Job(NamedTuple):
    """A variant of the run. Its figures are the first rank's, if the model could be split perfectly."""

    seconds: float
    state_bytes: float
    activation_bytes: float
    changes: Changes
    planner: Planner

    def fits(self, activation_factor: float) -> bool:
        return self.state_bytes + activation_factor * self.activation_bytes <= self.planner.limit


def _step_seconds(job: PlannedJob) -> float:
    return job.best.step_seconds


class JobSearch:
    """Searches the variants of a run that its config leaves open.

    Args:
        costs_of: Gives each variant's costs.
        given: The changes that every variant has.
        sizes: The names in `SIZE_KEYS` of the parallel sizes to search.
        vp: The only VP size to search, if any.
    """

    def __init__(self, run: Run, costs_of: CostsOf, given: Changes, sizes: Sequence[str], vp: int | None) -> None:
        self.run = run
        self.costs_of = costs_of
        self.given = given
        self.sizes = sizes
        self.vp = vp
        self.world = given.get(WORLD, run.sizes.world)
        self._micro_batch_changes_numerics = bool(numerical_changes(run, {MICRO_BATCH: 2}))
        self._refusals: list[UserError] = []
        # One job for each set of parallel sizes, with nothing else changed.
        self._plain_jobs = list(self._jobs(self._all_sizes()))
        if not self._plain_jobs:
            raise UserError(f"No TP, PP and EP work on {self.world} ranks. With the least of each: {self._refusals[0]}")

    def fastest(self, count: int = LISTED, to_beat: float = math.inf) -> list[PlannedJob]:
        """Returns the best job for each of the `count` best parallel sizes, the fastest first.

        Only jobs that fit, and whose step takes less than `to_beat` seconds, are listed.
        """
        ranked = self._rank(self._plain_jobs, count, to_beat, same_numerics=True)
        if ranked:
            to_beat = min(to_beat, _WORTH_IT * ranked[0].best.step_seconds)

        # Jobs that might beat those with a leaner optimizer, or with a micro-batch size that changes the numerics.
        near = [job for job in self._plain_jobs if job.seconds * _WORTH_IT < to_beat]
        others: list[_Job] = []
        for job in near:
            if not job.fits(_INTERLEAVED):
                others += self._jobs(job.changes | choice for choice in self._optimizers(job))
        if self._micro_batch_changes_numerics:
            others += near
        ranked += self._rank(others, max(1, count - len(ranked)), to_beat, same_numerics=False)
        return sorted(ranked, key=_step_seconds)[:count]

    def nothing_fits(self, costs_of: CostsOf) -> UserError:
        """Returns an error that says how far off the leanest job is. `costs_of` prices the remedies in it."""
        jobs = [self._leanest_variant(job) for job in self._plain_jobs]
        jobs.sort(key=lambda job: job.state_bytes + job.activation_bytes)
        planned = [PlannedJob(self._shown(job), job.planner, job.planner.leanest()) for job in jobs[:LISTED]]
        changes, planner, nearest = min(planned, key=lambda job: job.best.memory_bytes)
        details = nothing_fits(planner, nearest, costs_of, changes, self._on_more_ranks())
        ranks = "ranks" if self.world > 1 else "rank"
        return UserError(
            f"No TP, PP and EP fit on {self.world} {ranks}, whatever else the config leaves open. {details}"
        )

    def _leanest_variant(self, job: _Job) -> _Job:
        optimizers = self._optimizers(job)
        if optimizers:
            job = self._job(job.changes | optimizers[-1]) or job
        return self._job(job.changes | left_open(self.run.config, FULL_RECOMPUTE)) or job

    def _on_more_ranks(self) -> PlannedJob | None:
        for world in (2 * self.world, 4 * self.world, 8 * self.world):
            try:
                search = JobSearch(self.run, self.costs_of, self.given | {WORLD: world}, self.sizes, self.vp)
                found = search.fastest(1)
            except UserError:
                continue
            if found:
                job = found[0]
                changes = {WORLD: world} | job.changes | {LAYOUT_KEY: str(job.best.placement.layout)}
                return job._replace(changes=changes)
        return None

    def _shown(self, job: _Job) -> Changes:
        """Returns the overrides that a user would type for the job."""
        return job.changes | {key: value for key, value in self.given.items() if key != WORLD}

    def _all_sizes(self) -> Iterator[Changes]:
        """Yields the sets of parallel sizes that divide the world."""
        model = self.run.architecture
        own = self.run.sizes

        def choices(name: str, own_size: int, most: int) -> list[int]:
            if name not in self.sizes:
                return [own_size]
            return [size for size in range(1, min(most, self.world) + 1) if self.world % size == 0]

        combinations = itertools.product(
            choices("TP", own.tp, _MOST_TP),
            choices("CP", own.cp, _MOST_CP),
            choices("PP", own.pp, min(model.num_layers, MAX_STAGES)),
            choices("EP", own.ep, model.experts.num_experts if model.experts else 1),
        )
        for number, (tp, cp, pp, ep) in enumerate(combinations):
            fewest_ranks = pp * math.lcm(tp * cp, ep * own.etp)
            # The least of each is always tried, so that there is a refusal to show if nothing works.
            if number == 0 or self.world % fewest_ranks == 0:
                chosen = {"TP": tp, "CP": cp, "PP": pp, "EP": ep}
                yield {key: chosen[name] for name, key in SIZE_KEYS.items() if name in self.sizes}

    def _optimizers(self, job: _Job) -> list[Changes]:
        return optimizer_choices(self.run.config) if job.planner.pricing.costs.on_gpu else []

    def _jobs(self, all_changes: Iterable[Changes]) -> Iterator[_Job]:
        """Yields the job for each set of changes that isn't refused."""
        for changes in all_changes:
            job = self._job(changes)
            if job:
                yield job

    def _job(self, changes: Changes) -> _Job | None:
        """Prices the perfect split of the run with these changes. Returns None if they are refused."""
        try:
            planner = self._planner(changes)
        except UserError as refusal:
            self._refusals.append(refusal)
            return None
        run = planner.run
        pp = run.sizes.pp
        microbatches = run.sizes.microbatches
        one_stage = planner.placed(Layout.even(run.architecture.num_layers, 1, run.placement.has_drafter))
        whole = planner.pricing.stage(one_stage, one_stage.stages[0])
        loss = planner.pricing.costs.parts["lm_loss"]  # which can't be split

        slowest_rank = max((whole.forward + whole.backward) / pp, loss.forward + loss.backward)
        bubble = (pp - 1) / (self.vp or planner.vps()[-1])  # in micro-batches
        return _Job(
            seconds=slowest_rank * (microbatches + bubble) + whole.update / pp,
            state_bytes=(whole.weights + whole.gradients + whole.optimizer) / pp,
            activation_bytes=min(pp, microbatches) * whole.kept / pp,
            changes=changes,
            planner=planner,
        )

    def _planner(self, changes: Changes) -> Planner:
        all_changes = self.given | changes
        if SIZE_KEYS["PP"] in changes:
            all_changes[LAYOUT_KEY] = "auto"
        run = self.run.varied(all_changes)
        planner = Planner(run, self.costs_of(run))
        if self.vp and self.vp > 1 and not planner.can_interleave:
            raise UserError(f"Megatron can't interleave, as --vp {self.vp} asks.")
        can_overlap = run.sizes.ep > 1 and (run.sizes.pp == 1 or planner.can_interleave)
        if planner.pricing.options.overlap_moe_expert_parallel_comm and not can_overlap:
            raise UserError("overlap_moe_expert_parallel_comm needs EP, and PP 1 or interleaving.")
        return planner

    def _with_more_recomputation(self, job: _Job) -> Iterator[_Job]:
        """Yields the job, and then variants that recompute ever more."""
        yield job
        if self.run.config.megatron.get("recompute_granularity") == "full":
            return
        additions = (left_open(self.run.config, choice) for choice in recompute_choices(job.planner.run))
        yield from self._jobs(job.changes | addition for addition in additions if addition)

    def _recomputing(self, job: _Job) -> Iterator[_Job]:
        """Yields those of the job's ways to recompute that may fit, until memory is no longer short."""
        for variant in self._with_more_recomputation(job):
            if variant.fits(_SKEWED):
                yield variant
            if variant.fits(_INTERLEAVED) and variant.planner.has_room(self.vp):
                return

    def _micro_batches(self, job: _Job, same_numerics: bool) -> Iterator[_Job]:
        """Yields the job, and then the job with each larger micro-batch, for as long as that gains."""
        changes_optimizer = any(key.startswith("optimizer.") for key in job.changes)
        if same_numerics or changes_optimizer:  # Otherwise the job itself has already been ranked.
            yield job
        if is_given(self.run.config, MICRO_BATCH) or (same_numerics and self._micro_batch_changes_numerics):
            return
        for size in _MICRO_BATCHES:
            larger = self._job(job.changes | {MICRO_BATCH: size})
            if not larger or larger.seconds > 0.99 * job.seconds:
                return
            job = larger
            yield job

    def _rank(self, jobs: list[_Job], count: int, to_beat: float, same_numerics: bool) -> list[PlannedJob]:
        """Searches the layouts of the jobs' variants, the most promising first, and returns the `count` fastest."""
        best_by_sizes: dict[tuple[int, ...], PlannedJob] = {}
        # An entry has a job's price, a tie-breaker, the job, and its variants that recompute more. An entry with None
        # for those has yet to be given its micro-batch size and its recomputation.
        queue: list[tuple[float, int, _Job, Iterator[_Job] | None]] = []
        tie_breaker = itertools.count()

        def queue_next(variants: Iterator[_Job]) -> None:
            variant = next(variants, None)
            if variant:
                heapq.heappush(queue, (variant.seconds, next(tie_breaker), variant, variants))

        for job in jobs:
            if job.fits(activation_factor=0):
                # A larger micro-batch may make it faster than its price.
                heapq.heappush(queue, (job.seconds * _WORTH_IT**2, next(tie_breaker), job, None))

        searches = 0
        while queue and (searches < _MOST_SEARCHES or not best_by_sizes):
            seconds, _, job, variants = heapq.heappop(queue)
            times = sorted(map(_step_seconds, best_by_sizes.values()))
            last_listed = times[count - 1] if len(times) >= count else math.inf
            if seconds >= min(to_beat, last_listed):
                break
            if variants is None:
                for sized in self._micro_batches(job, same_numerics):
                    queue_next(self._recomputing(sized))
                continue

            planner = job.planner
            sizes = planner.run.sizes
            key = (sizes.tp, sizes.cp, sizes.pp, sizes.ep)
            known = best_by_sizes.get(key)
            if known and seconds >= 0.99 * known.best.step_seconds:
                continue
            queue_next(variants)
            if not planner.has_room(self.vp):
                continue
            searches += 1
            best = planner.search([self.vp] if self.vp else planner.vps(), planner.loss_stages)
            must_beat = known.best.step_seconds if known else to_beat
            if best and planner.fits(best) and best.step_seconds < must_beat:
                best_by_sizes[key] = PlannedJob(self._shown(job), planner, best)
        return sorted(best_by_sizes.values(), key=_step_seconds)[:count]
