"""The best layout, beside those that a user would compare it with."""

from dataclasses import dataclass

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.planner.planner import Planner, is_bare
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import CostsOf, nothing_fits
from mcore_qwen35.trainer.config.run import LAYOUT_KEY


@dataclass(frozen=True)
class Plan:
    best: Prediction  # with a loss stage that the config allows
    given: Prediction | None  # the layout that the config writes out
    even: Prediction
    other_loss_stage: Prediction | None = None  # the best with the loss stage that the config rules out, if faster
    other_kind: Prediction | None = None  # the best with decoder layers beside `m` if `best` has none, and the reverse
    portable: Prediction | None = None  # the best that Megatron-LM and ms-swift can train, if they can't train `best`


def describe(planner: Planner, vp: int | None = None) -> Plan:
    """Plans the layout as it is written, with no search. `vp` is that of the even split to compare it with."""
    run = planner.run
    layout = run.placement.layout
    if not layout.has_trunk:  # It has no layers to share out.
        return Plan(best=planner.as_written, given=planner.as_written, even=planner.as_written)
    vp = vp or max(layout.vp_size, planner.vps()[0])
    even = planner.with_best_loss_stage(Layout.even(layout.num_layers, layout.pp_size, run.placement.has_drafter, vp))
    is_written = run.config.parallel.pipeline_model_parallel_layout is not None and LAYOUT_KEY not in run.open_keys
    given = planner.with_best_loss_stage(layout) if is_written else None
    return Plan(best=given or even, given=given, even=even)


def require_interleaving(planner: Planner, vp: int | None) -> None:
    """Refuses a `--vp` above 1 where Megatron can't interleave."""
    if vp and vp > 1 and not planner.can_interleave:
        sizes = planner.run.sizes
        raise UserError(
            f"--vp {vp}: at {sizes}, with {sizes.microbatches} micro-batches, Megatron can't interleave. That "
            "takes PP above 1, at least PP micro-batches, and on two ranks no megatron.batch_p2p_comm."
        )


def make_plan(planner: Planner, costs_of: CostsOf, vp: int | None = None) -> Plan:
    """Searches for the best layout, and raises a `UserError` if none fits.

    Args:
        costs_of: Gives the costs of the other settings that the error suggests.
        vp: The only VP size to search, if any.
    """
    loss_stages = planner.loss_stages
    start = describe(planner, vp)
    vps = [vp] if vp else planner.vps()
    known = [each for each in (start.given, start.even) if each and (not vp or each.schedule.vp == vp)]
    found = [planner.search(vps, loss_stages)]
    if known:  # The written layout's VP is searched wherever the search over the others stopped.
        found.append(planner.search([known[0].schedule.vp], loss_stages))
    best = planner.best_of([*known, *found])
    if not planner.fits(best):
        raise nothing_fits(planner, best, costs_of)

    other_kind = planner.search(
        sorted({vps[0], best.schedule.vp}), loss_stages, kind="shared" if is_bare(best.placement) else "bare"
    )
    if other_kind and planner.best_of([best, other_kind]) is other_kind:
        runner_up = best
        best = other_kind
        other_kind = runner_up

    other_loss_stage = None
    if planner.run.placement.has_mtp and len(loss_stages) == 1 and planner.run.sizes.pp > 1:
        ruled_out: LossStage = "mtp" if loss_stages == ("last",) else "last"
        winner = planner.best_of([best, planner.search(vps, [ruled_out])])
        if winner is not best:
            other_loss_stage = winner

    is_ours_alone = best.placement.has_head_behind_embedding or best.placement.has_mtp_loss_before_last_stage
    portable = planner.search(vps, ["last"], portable=True) if is_ours_alone else None
    return Plan(best, start.given, start.even, other_loss_stage, other_kind, portable)
