"""The search over VP, the MTP head's stage and its loss's stage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.layout.schedule import is_valid_group_size
from mcore_qwen35.planner.candidates import Candidates, are_few
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.planner.costs.stages import Pricing
from mcore_qwen35.planner.prediction import MAX_STAGES, Prediction, predict
from mcore_qwen35.planner.search import Chains, Found, Kind, Search
from mcore_qwen35.trainer.config.run import Run

MOST_VP = 4
_THINNEST = 1.5  # decoder layers in the mean chunk
USABLE = 0.9  # of a device's memory; the rest is for its context, NCCL's buffers and fragmentation


def memory_limit(run: Run, costs: Costs) -> float:
    cluster = run.config.cluster
    if cluster.memory_limit_gib:
        return cluster.memory_limit_gib * 2**30
    return USABLE * (cluster.device.memory_gib * 2**30 if cluster.device else costs.memory_bytes)


def loss_stages(run: Run) -> tuple[LossStage, ...]:
    """Returns those that the config leaves open."""
    asked = run.config.mtp.loss_stage
    if asked != "auto":
        return (asked,)
    return ("last", "mtp") if run.placement.has_mtp else ("last",)


def is_bare(placement: Placement) -> bool:
    """Returns whether the stage of `m`, or with none that of `L`, holds no decoder layer."""
    return not next(plan for plan in placement.stages if plan.has_drafter or plan.has_loss).layers


@dataclass(frozen=True)
class _Family:
    vp: int
    head: int
    loss_stage: LossStage
    kind: Kind


class Planner:
    def __init__(self, run: Run, costs: Costs) -> None:
        self.run, self.pricing, self.limit = run, Pricing(run, costs), memory_limit(run, costs)
        self._chains: dict[int, Chains] = {}
        self._searches: dict[_Family, Search] = {}
        self._found: dict[_Family, Found] = {}
        self._predictions: dict[Placement, Prediction] = {}

    def placed(self, layout: Layout, loss_stage: LossStage = "last") -> Placement:
        return replace(self.run.placement, layout=layout, mtp_loss_stage=loss_stage)

    def predict(self, layout: Layout, loss_stage: LossStage) -> Prediction:
        placement = self.placed(layout, loss_stage)
        if placement not in self._predictions:
            self._predictions[placement] = predict(self.pricing, placement)
        return self._predictions[placement]

    @property
    def as_written(self) -> Prediction:
        return self.predict(self.run.placement.layout, self.run.placement.mtp_loss_stage)

    def fits(self, prediction: Prediction) -> bool:
        return prediction.memory_bytes <= self.limit

    def best_of(self, predictions: Iterable[Prediction]) -> Prediction:
        """Returns the fastest that fits, and of equals the first. Where none fits, the one that comes nearest."""
        found = list(predictions)
        if not (fitting := list(filter(self.fits, found))):
            return min(found, key=lambda each: each.memory_bytes)
        least = min(each.step_seconds for each in fitting)
        return next(each for each in fitting if each.step_seconds <= least * (1 + 1e-9))

    @property
    def can_interleave(self) -> bool:
        sizes, options = self.run.sizes, self.pricing.options
        group = options.microbatch_group_size_per_vp_stage or sizes.microbatches
        # Before 0.20, Megatron mixes up two interleaved ranks' batched transfers.
        is_deep = sizes.after(0).microbatches >= sizes.pp > 1 + bool(options.batch_p2p_comm)
        return is_deep and is_valid_group_size(group, sizes.microbatches, sizes.pp)

    def vps(self) -> list[int]:
        """Returns those that Megatron takes with this run's settings, and whose chunks aren't too thin to balance."""
        sizes, options = self.run.sizes, self.pricing.options
        if not self.can_interleave:
            return [1]
        layers = self.run.architecture.num_layers
        most = max(
            vp
            for vp in range(1, MOST_VP + 1)
            for stages in [vp * sizes.pp]
            if vp == 1 or stages <= min(MAX_STAGES, 3 + layers / (1 if are_few(layers, stages) else _THINNEST))
        )
        least = 2 if options.overlap_p2p_comm or options.overlap_moe_expert_parallel_comm else 1
        return list(range(least, max(least, most) + 1))

    def search(
        self, vps: Sequence[int], stages: Sequence[LossStage], kind: Kind = "any", portable: bool = False
    ) -> Prediction | None:
        """Returns None if no layout is of that kind. Unless the layouts are few, a VP that does worse ends the search.

        A `portable` layout has `m` in no later chunk of the first rank.
        """
        best = None
        for vp in vps:
            if not (found := list(self._best_of_each_family(vp, stages, kind, portable))):
                continue
            here = self.best_of(found)
            best = self.best_of([best, here]) if best else here
            is_exact = are_few(self.run.architecture.num_layers, (vp + 1) * self.run.sizes.pp)
            is_near = self.fits(here) and here.step_seconds < 1.02 * best.step_seconds
            if self.fits(best) and not (is_exact or is_near):
                break
        return best

    def _families(self, vp: int, loss_stage: LossStage, kind: Kind) -> list[_Family]:
        """Megatron needs `m` in a rank's last chunk. Unless the layouts are few, no stage is left empty after it."""
        layers, pp = self.run.architecture.num_layers, self.run.sizes.pp
        last = pp * vp - 1
        places = 1 if not self.run.placement.has_drafter else pp if are_few(layers, pp * vp) else min(pp, 2)
        # On one stage with `L`, the head's loss has nowhere else to be.
        heads = [head for head in range(last, last - places, -1) if head or kind != "bare"]
        return [_Family(vp, head, "last" if head == last else loss_stage, kind) for head in heads]

    def _best_of_each_family(
        self, vp: int, stages: Sequence[LossStage], kind: Kind, portable: bool
    ) -> Iterator[Prediction]:
        to_beat = math.inf
        for stage in stages:
            for family in self._families(vp, stage, kind):
                if portable and family.head and family.head % self.run.sizes.pp == 0:
                    continue
                search = self._search(family)
                if found := self._found.get(family) or (search.fastest(to_beat) if search.fits else search.leanest):
                    self._found[family], to_beat = found, min(to_beat, found.seconds)
                    yield self.predict(search.candidates.placement(found.row).layout, stage)

    def _search(self, family: _Family) -> Search:
        if family not in self._searches:
            candidates = Candidates(self.pricing, family.vp, family.head, family.loss_stage)
            chains = self._chains.setdefault(family.vp, Chains(candidates.schedule))
            self._searches[family] = Search(candidates, chains, self.limit, family.kind)
        return self._searches[family]

    def has_room(self, vp: int | None = None) -> bool:
        return (not vp and self.fits(self.as_written)) or self.fits(self.leanest(vp))

    def leanest(self, vp: int | None = None) -> Prediction:
        """Returns a layout that fits, or the one that comes nearest. It takes no simulation."""
        vp, stages = vp or self.vps()[0], loss_stages(self.run)
        searches = [(self._search(family), stage) for stage in stages for family in self._families(vp, stage, "any")]
        found = (
            self.predict(search.candidates.placement(search.leanest.row).layout, stage) for search, stage in searches
        )
        return min(found, key=lambda each: each.memory_bytes)
