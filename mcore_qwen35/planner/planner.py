"""Predicts one run's layouts, and searches over VP, the MTP head's stage and its loss's stage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.layout.schedule import is_valid_group_size
from mcore_qwen35.planner.costs.options import read_options
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.planner.costs.stages import Pricing
from mcore_qwen35.planner.costs.tower import largest_image
from mcore_qwen35.planner.prediction import MAX_STAGES, Prediction, predict
from mcore_qwen35.planner.search import Candidates, Chains, Found, Kind, Search, are_few
from mcore_qwen35.trainer.config.cluster_section import ClusterSection
from mcore_qwen35.trainer.config.run import Run

MOST_VP = 4
USABLE = 0.9  # of a device's memory; the rest is for its context, NCCL's buffers and fragmentation
_THINNEST = 1.5  # decoder layers in the mean chunk, where the search isn't exact
_NEAR = 1.02  # A VP whose step takes less than this times the best doesn't end the search.


def _memory_limit(cluster: ClusterSection, costs: Costs) -> float:
    if cluster.memory_limit_gib:
        return cluster.memory_limit_gib * 2**30
    memory_bytes = cluster.device.memory_gib * 2**30 if cluster.device else costs.memory_bytes
    return USABLE * memory_bytes


def is_bare(placement: Placement) -> bool:
    """Returns whether the stage of `m`, or without a drafter that of `L`, holds no decoder layer."""
    head = next(plan for plan in placement.stages if plan.has_drafter or plan.has_loss)
    return not head.layers


@dataclass(frozen=True)
class _Family:
    """Layouts that differ only in their stages' numbers of decoder layers."""

    vp: int
    head: int  # the stage of `m`, or without a drafter the last
    loss_stage: LossStage
    kind: Kind


class Planner:
    """Predicts and searches the layouts of a run, with all of its other settings as they are.

    Attributes:
        limit: The bytes that a rank's tensors may take.
    """

    def __init__(self, run: Run, costs: Costs) -> None:
        options = read_options(run.config)
        max_pixels = run.config.data.image_max_pixels
        image_side = largest_image(run.description, max_pixels, costs.work.context) if run.vision else 0
        self.run = run
        self.pricing = Pricing(costs, run.description, run.sizes, options, image_side)
        self.limit = _memory_limit(run.config.cluster, costs)
        self._chains: dict[int, Chains] = {}  # by VP
        self._searches: dict[_Family, Search] = {}
        self._found: dict[_Family, Found] = {}
        self._predictions: dict[Placement, Prediction] = {}

    @property
    def loss_stages(self) -> tuple[LossStage, ...]:
        """Returns the values of `mtp.loss_stage` that the config allows."""
        asked = self.run.config.mtp.loss_stage
        if asked != "auto":
            return (asked,)
        return ("last", "mtp") if self.run.placement.has_mtp else ("last",)

    def placed(self, layout: Layout, loss_stage: LossStage = "last") -> Placement:
        return replace(self.run.placement, layout=layout, mtp_loss_stage=loss_stage)

    def predict(self, layout: Layout, loss_stage: LossStage) -> Prediction:
        """Returns the time and memory of any layout with the run's PP."""
        placement = self.placed(layout, loss_stage)
        if placement not in self._predictions:
            self._predictions[placement] = predict(self.pricing, placement)
        return self._predictions[placement]

    def with_best_loss_stage(self, layout: Layout) -> Prediction:
        return self.best_of(self.predict(layout, loss_stage) for loss_stage in self.loss_stages)

    @property
    def as_written(self) -> Prediction:
        """Returns the prediction for the run's own layout and loss stage."""
        return self.predict(self.run.placement.layout, self.run.placement.mtp_loss_stage)

    def fits(self, prediction: Prediction) -> bool:
        return prediction.memory_bytes <= self.limit

    def best_of(self, predictions: Iterable[Prediction | None]) -> Prediction:
        """Returns the fastest that fits, and of equals the first. Where none fits, the one that comes nearest."""
        found = [each for each in predictions if each]
        fitting = [each for each in found if self.fits(each)]
        if not fitting:
            return min(found, key=lambda each: each.memory_bytes)
        least = min(each.step_seconds for each in fitting)
        return next(each for each in fitting if each.step_seconds <= least * (1 + 1e-9))

    @property
    def can_interleave(self) -> bool:
        sizes = self.run.sizes
        options = self.pricing.options
        # Before 0.20, Megatron mixes up two interleaved ranks' batched transfers.
        least_pp = 3 if options.batch_p2p_comm else 2
        first_microbatches = sizes.after(0).microbatches  # a ramp-up begins with the fewest
        if sizes.pp < least_pp or first_microbatches < sizes.pp or not self.run.placement.layout.has_trunk:
            return False
        group_size = options.microbatch_group_size_per_vp_stage or sizes.microbatches
        return is_valid_group_size(group_size, sizes.microbatches, sizes.pp)

    def vps(self) -> list[int]:
        """Returns the VP sizes that Megatron takes with this run, and whose chunks aren't too thin to balance."""
        if not self.can_interleave:
            return [1]
        options = self.pricing.options
        must_interleave = options.overlap_p2p_comm or options.overlap_moe_expert_parallel_comm
        least = 2 if must_interleave else 1
        layers = self.run.architecture.num_layers
        most = least
        for vp in range(2, MOST_VP + 1):
            stages = vp * self.run.sizes.pp
            thinnest = 1 if are_few(layers, stages) else _THINNEST
            # `E`, `m` and `L` may each have a stage without layers.
            if stages <= min(MAX_STAGES, 3 + layers / thinnest):
                most = vp
        return list(range(least, most + 1))

    def search(
        self, vps: Sequence[int], loss_stages: Sequence[LossStage], kind: Kind = "any", portable: bool = False
    ) -> Prediction | None:
        """Returns the fastest layout that fits, or else the one that comes nearest; or None if none is of that kind.

        Args:
            vps: The VP sizes to try, in order. Unless the layouts are few, one that does worse ends the search.
            loss_stages: The values of `mtp.loss_stage` to try.
            kind: Whether the stage of `m` holds decoder layers.
            portable: Leave out layouts with `m` in a later chunk of the first rank, which other trainers can't train.
        """
        best = None
        for vp in vps:
            found = list(self._best_of_each_family(vp, loss_stages, kind, portable))
            if not found:
                continue
            best_here = self.best_of(found)
            best = self.best_of([best, best_here])
            next_is_exact = are_few(self.run.architecture.num_layers, (vp + 1) * self.run.sizes.pp)
            is_near = self.fits(best_here) and best_here.step_seconds < _NEAR * best.step_seconds
            if self.fits(best) and not (next_is_exact or is_near):
                break
        return best

    def _families(self, vp: int, loss_stage: LossStage, kind: Kind) -> list[_Family]:
        """Megatron needs `m` in a rank's last chunk. Unless the layouts are few, no stage is left empty after it."""
        pp = self.run.sizes.pp
        if not self.run.placement.has_drafter:
            positions = 1
        elif are_few(self.run.architecture.num_layers, pp * vp):
            positions = pp
        else:
            positions = min(pp, 2)
        last = pp * vp - 1
        families = []
        for head in range(last, last - positions, -1):
            if head == 0 and kind == "bare":  # No stage would be left for the layers.
                continue
            # On one stage with `L`, the head's loss has nowhere else to be.
            families.append(_Family(vp, head, "last" if head == last else loss_stage, kind))
        return families

    def _best_of_each_family(
        self, vp: int, loss_stages: Sequence[LossStage], kind: Kind, portable: bool
    ) -> Iterator[Prediction]:
        to_beat = math.inf
        for loss_stage in loss_stages:
            for family in self._families(vp, loss_stage, kind):
                is_behind_embedding = family.head > 0 and family.head % self.run.sizes.pp == 0
                if portable and is_behind_embedding:
                    continue
                search = self._search(family)
                found = self._found.get(family)
                if not found:
                    found = search.fastest(to_beat) if search.fits else search.leanest
                if found:
                    self._found[family] = found
                    to_beat = min(to_beat, found.seconds)
                    yield self.predict(search.candidates.placement(found.row).layout, loss_stage)

    def _search(self, family: _Family) -> Search:
        if family not in self._searches:
            candidates = Candidates(self.pricing, family.vp, family.head, family.loss_stage)
            chains = self._chains.setdefault(family.vp, Chains(candidates.schedule))
            self._searches[family] = Search(candidates, chains, self.limit, family.kind)
        return self._searches[family]

    def has_room(self, vp: int | None = None) -> bool:
        """Returns whether any layout fits."""
        if not vp and self.fits(self.as_written):
            return True
        return self.fits(self.leanest(vp))

    def leanest(self, vp: int | None = None) -> Prediction:
        """Returns a layout that fits, or the one that comes nearest. It takes no simulation."""
        if not self.run.placement.layout.has_trunk:  # It has no layers to move.
            return self.as_written
        vp = vp or self.vps()[0]
        found = []
        for loss_stage in self.loss_stages:
            for family in self._families(vp, loss_stage, "any"):
                search = self._search(family)
                found.append(self.predict(search.candidates.placement(search.leanest.row).layout, loss_stage))
        return min(found, key=lambda each: each.memory_bytes)
