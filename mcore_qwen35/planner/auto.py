"""Settles `pipeline_model_parallel_layout: auto` and `mtp.loss_stage: auto`."""

from collections.abc import Callable
from dataclasses import replace

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.costs.estimates import estimate
from mcore_qwen35.planner.costs.measurements import Measurements, measured_costs
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.remedies import CostsOf, in_units, nothing_fits
from mcore_qwen35.planner.report import caveats
from mcore_qwen35.trainer.config.cluster_section import DEVICES, Device
from mcore_qwen35.trainer.config.resuming import changed_keys
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, LOSS_STAGE_KEY, Run
from mcore_qwen35.weights.sources.checkpoints import Checkpoint

DEFAULT_DEVICE = DEVICES["h100"]
Tell = Callable[[str], None]
# With another value of one of these, the layout that a run chose may be invalid, or no longer fit.
_CHOSEN_FOR = (
    "parallel.",
    "cluster.world_size",
    "cluster.memory_limit_gib",
    "train.micro_batch_size",
    "megatron.recompute_",
    "megatron.overlap_p2p_comm",
    "megatron.batch_p2p_comm",
    LOSS_STAGE_KEY,
)


def costs_for_any_sizes(measured: Measurements | None, device: Device | None, rows: Rows) -> CostsOf:
    """Returns a function that gives any run's costs.

    Args:
        measured: Measurements, which are scaled where a run has other sizes. Without any, costs are estimated.
        device: Whose figures the estimates and the scaling use; by default an H100's.
        rows: What the data's sequences are like.
    """
    figures = device or DEFAULT_DEVICE

    def costs_of(run: Run) -> Costs:
        work = Workload.of(run, rows)
        if measured:
            return measured_costs(measured, work, run.sizes, figures)
        return estimate(work, run.sizes, figures)

    return costs_of


def with_choice(run: Run, layout: str, loss_stage: str) -> Run:
    """Returns the run with these values for whichever of the two keys are `auto`."""
    values = {LAYOUT_KEY: layout, LOSS_STAGE_KEY: loss_stage}
    changes = {key: values[key] for key in run.open_keys} | {"parallel.pipeline_model_parallel_size": run.sizes.pp}
    return replace(run.varied(changes), chosen=run.open_keys)


def announce(run: Run, why: str, tell: Tell, verb: str = "chose") -> Run:
    """Tells the user each value that was chosen, and returns the run."""
    values = {LAYOUT_KEY: f'"{run.placement.layout}"', LOSS_STAGE_KEY: run.placement.mtp_loss_stage}
    for key in run.chosen:
        reason = f", {why}" if key == run.chosen[0] else ""
        tell(f"{key}: auto {verb} {values[key]}{reason}")
    return run


def settle_without_costs(run: Run, resumed: Checkpoint | None, tell: Tell) -> Run:
    """Takes the choice of the checkpoint, or the only one that there is. Otherwise the keys stay open.

    Args:
        resumed: The checkpoint that the run resumes from, if any.
        tell: Shows the user a line.
    """
    if not run.open_keys:
        return run
    if resumed and set(run.open_keys) <= set(resumed.manifest.chosen):
        saved = resumed.manifest.config
        layout = saved["parallel"]["pipeline_model_parallel_layout"]
        changed = _key_that_voids(layout, run, resumed)
        if not changed:
            kept = with_choice(run, layout, saved["mtp"]["loss_stage"])
            return announce(kept, "as it chose before", tell, verb="keeps")
        tell(f"{changed} has changed, so auto chooses again.")

    head_stands_apart = run.placement.has_mtp and not run.placement.stages[-1].has_mtp
    if run.sizes.pp == 1:
        why = "since pipeline_model_parallel_size is 1"
    elif LAYOUT_KEY not in run.open_keys and not head_stands_apart:
        why = "since no MTP head stands apart from L"
    else:
        return run
    return announce(with_choice(run, str(run.placement.layout), "last"), why, tell)


def _key_that_voids(saved_layout: str, run: Run, resumed: Checkpoint) -> str | None:
    """Returns a key whose change since the checkpoint calls for a new choice."""
    for key in changed_keys(run, resumed):
        if key.startswith(_CHOSEN_FOR) and key not in run.open_keys:
            return key
    is_interleaved = saved_layout.count("|") >= run.sizes.pp
    if is_interleaved and run.sizes.after(0).microbatches < run.sizes.pp:
        return "train.global_batch_size"
    return None


def choose(run: Run, costs_of: CostsOf, tell: Tell, must_fit: bool = True) -> tuple[str, str, str]:
    """Returns the layout, the loss stage, and why. Unless it `must_fit`, the nearest layout will do."""
    costs = costs_of(run)
    planner = Planner(run, costs)
    written = None if LAYOUT_KEY in run.open_keys else planner.with_best_loss_stage(run.placement.layout)
    is_kept = written and (planner.fits(written) or not must_fit)
    best = written if is_kept else planner.search(planner.vps(), planner.loss_stages)
    assert best
    if must_fit and not planner.fits(best):
        raise nothing_fits(planner, best, costs_of)
    if written and written is not best:
        raise UserError(
            f"With either {LOSS_STAGE_KEY}, the layout needs {in_units(written.memory_bytes - planner.limit)} more "
            f"than the limit of {in_units(planner.limit)} on a rank. "
            f'"{best.placement.layout}" would fit: use that, or auto.'
        )
    for line in caveats(run, costs):
        tell(line)
    why = f"predicting {best.step_seconds:.3g} s a step and {in_units(best.memory_bytes)} on a rank (costs: {costs})"
    return str(best.placement.layout), best.placement.mtp_loss_stage, why


def settle_by_estimates(run: Run, resumed: Checkpoint | None, tell: Tell, rows: Rows, must_fit: bool) -> Run:
    """Settles the open keys for a command that doesn't train, and so doesn't measure."""
    run = settle_without_costs(run, resumed, tell)
    if not run.open_keys:
        return run
    # With no device named, no memory is known to be short.
    device = run.config.cluster.device or DEFAULT_DEVICE.model_copy(update={"memory_gib": 1e9})
    layout, loss_stage, why = choose(run, costs_for_any_sizes(None, device, rows), tell, must_fit)
    return announce(with_choice(run, layout, loss_stage), f"{why}. `train` measures, and may choose otherwise", tell)
