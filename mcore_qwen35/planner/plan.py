"""The best layout, beside those that a user would compare it with."""

from dataclasses import dataclass

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.planner import Planner, is_bare, loss_stages
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import CostsOf, nothing_fits
from mcore_qwen35.trainer.config.run import LAYOUT_KEY


@dataclass(frozen=True)
class Plan:
    best: Prediction  # with a loss stage that the config allows
    given: Prediction | None
    even: Prediction
    other_loss_stage: Prediction | None = None  # if that, which the config rules out, is faster
    other_kind: Prediction | None = None  # the best with decoder layers beside `m` if `best` has none, and the reverse
    portable: Prediction | None = None  # the best that Megatron-LM and ms-swift can train, if they can't train `best`


def at_its_best(planner: Planner, layout: Layout) -> Prediction:
    return planner.best_of(planner.predict(layout, stage) for stage in loss_stages(planner.run))


def describe(planner: Planner, vp: int | None = None) -> Plan:
    """Plans the layout as it is written, with no search."""
    run = planner.run
    is_written = run.config.parallel.pipeline_model_parallel_layout is not None and LAYOUT_KEY not in run.open_keys
    layout, vp = run.placement.layout, vp or max(run.placement.layout.vp_size, planner.vps()[0])
    even = at_its_best(planner, Layout.even(layout.num_layers, layout.pp_size, run.placement.has_drafter, vp))
    given = at_its_best(planner, layout) if is_written else None
    return Plan(given or even, given, even)


def require_interleaving(planner: Planner, vp: int | None) -> None:
    if vp and vp > 1 and not planner.can_interleave:
        sizes = planner.run.sizes
        raise UserError(
            f"--vp {vp}: at {sizes}, with {sizes.microbatches} micro-batches, Megatron can't interleave. That "
            "takes PP above 1, at least PP micro-batches, and on two ranks no megatron.batch_p2p_comm."
        )


def make_plan(planner: Planner, costs_of: CostsOf, vp: int | None = None) -> Plan:
    run, allowed = planner.run, loss_stages(planner.run)
    start, vps = describe(planner, vp), [vp] if vp else planner.vps()
    known = [each for each in (start.given, start.even) if each and each.schedule.vp == (vp or each.schedule.vp)]
    # A written VP is searched wherever the search over the others stops.
    found = [planner.search(some, allowed) for some in (vps, [each.schedule.vp for each in known[:1]])]
    best = planner.best_of([*known, *filter(None, found)])
    if not planner.fits(best):
        raise nothing_fits(planner, best, costs_of)
    kinds = planner.search(sorted({vps[0], best.schedule.vp}), allowed, "shared" if is_bare(best.placement) else "bare")
    if kinds and planner.best_of([best, kinds]) is kinds:
        best, kinds = kinds, best
    other_loss_stage = None
    if run.placement.has_mtp and len(allowed) == 1 and run.sizes.pp > 1:
        other: LossStage = "mtp" if allowed == ("last",) else "last"
        winner = planner.best_of([best, *filter(None, [planner.search(vps, [other])])])
        other_loss_stage = None if winner is best else winner
    portable = planner.search(vps, ["last"], portable=True) if best.placement.has_head_behind_embedding else None
    return Plan(best, start.given, start.even, other_loss_stage, kinds, portable)
