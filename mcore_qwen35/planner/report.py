"""A plan as JSON, and as lines and tables."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mcore_qwen35.planner.choices import SIZE_KEYS, arithmetic_changes
from mcore_qwen35.planner.plan import Plan
from mcore_qwen35.planner.planner import Planner, is_bare
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import PlannedJob, as_overrides, in_units


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


def as_json(planner: Planner, plan: Plan, ranking: Sequence[PlannedJob], warnings: Sequence[str]) -> dict[str, Any]:
    costs, sizes = planner.pricing.costs, planner.run.sizes
    return {
        **_prediction(planner, plan.best),
        "world_size": sizes.world,
        "global_batch_size": sizes.global_batch,
        "memory_limit_bytes": int(planner.limit),
        **{name: each and _prediction(planner, each) for name, each in vars(plan).items() if name != "best"},
        "sizes": list(map(job_as_json, ranking)),
        "costs": {
            "source": costs.source,
            "device": costs.device,
            "parts": {part: cost._asdict() for part, cost in costs.parts.items()},
        },
        "warnings": list(warnings),
    }


def job_as_json(job: PlannedJob) -> dict[str, Any]:
    marks = arithmetic_changes(job.planner.run, job.changes)
    return {"overrides": job.changes, "changes_arithmetic": marks, **_prediction(job.planner, job.best)}


def _prediction(planner: Planner, prediction: Prediction) -> dict[str, Any]:
    placement = prediction.placement
    return {
        "layout": str(placement.layout),
        "pipeline_model_parallel_size": placement.layout.pp_size,
        "virtual_pipeline_model_parallel_size": placement.layout.vp_size,
        "loss_stage": placement.mtp_loss_stage,
        "step_seconds": prediction.step_seconds,
        "fits": planner.fits(prediction),
        "ranks": [
            {
                "pp_rank": number,
                "holds": [stage.describe() for stage in rank.stages],
                "busy_seconds": rank.busy_seconds,
                "memory_bytes": rank.memory_bytes,
                **{
                    f"{name}_bytes": getattr(rank, name)
                    for name in ("weights", "gradients", "optimizer", "activations", "copies")
                },
            }
            for number, rank in enumerate(prediction.ranks)
        ],
    }


def compared(plan: Plan, searched: bool) -> dict[str, Prediction]:
    named = {"Best": plan.best if searched else None, "Yours": plan.given, "Even split": plan.even}
    return {name: prediction for name, prediction in named.items() if prediction}


def as_text(planner: Planner, plan: Plan, ranking: Sequence[PlannedJob], searched: bool) -> Iterator[str | Table]:
    run, costs, columns = planner.run, planner.pricing.costs, compared(plan, searched)
    count = run.sizes.microbatches
    yield f"Costs are {costs}. Steps are simulated."
    if ranking:
        yield from _ranking(ranking)
    yield f"\n{run.sizes}, world size {run.sizes.world}, {count} micro-batch{'es' * (count > 1)} a step."
    yield f"A rank's tensors may take {in_units(planner.limit)}.\n"
    yield "One micro-batch, with nothing recomputed. A fused loss makes its gradients along with the loss."
    names = {"mlp": "moe"} if run.architecture.experts else {}
    rows = [
        (names.get(part, part), f"{cost.forward * 1e3:,.2f}", f"{cost.backward * 1e3:,.2f}", in_units(cost.kept))
        for part, cost in costs.parts.items()
    ]
    yield Table(("Part", "Forward ms", "Backward ms", "Activations kept"), rows)
    yield ""
    yield _by_rank(planner, columns)
    yield ""
    held = [
        (number, *map(in_units, (rank.weights, rank.gradients, rank.optimizer, rank.activations, rank.copies)))
        for number, rank in enumerate(plan.best.ranks)
    ]
    yield Table(
        (f"{next(iter(columns))}: PP rank", "Weights", "Gradients", "Optimizer", "Activations", "Of which copies"), held
    )
    yield ""
    yield from _advice(planner, plan)


def _ranking(ranking: Sequence[PlannedJob]) -> Iterator[str | Table]:
    rows = [
        (
            *(getattr(planner.run.sizes, name.lower()) for name in (*SIZE_KEYS, "DP")),
            best.schedule.vp,
            planner.run.sizes.micro_batch,
            *_memory_settings(planner),
            f"{best.step_seconds:.4g} s" + "*" * bool(arithmetic_changes(planner.run, changes)),
            in_units(best.memory_bytes),
        )
        for changes, planner, best in ranking
    ]
    yield ""
    yield Table((*SIZE_KEYS, "DP", "VP", "Micro-batch", "Recompute", "Optimizer", "Step", "Memory"), rows)
    reasons = {why for each in ranking for why in arithmetic_changes(each.planner.run, each.changes).values()}
    if reasons:
        yield f"* It changes the arithmetic: {'; or '.join(sorted(reasons))}."
    yield f"\nThe rest is for the first: {as_overrides(ranking[0].changes) or 'the config as it stands'}"


def _memory_settings(planner: Planner) -> tuple[str, str]:
    options = planner.pricing.options
    recompute = ", ".join(options.selectively_recomputed) or options.recompute_granularity or "none"
    if recompute == "full" and options.recompute_method == "block":
        recompute = f"{options.recompute_num_layers} of a chunk's layers"
    return recompute, "offloaded" if options.optimizer_cpu_offload else f"{8 * options.exp_avg_dtype}-bit moments"


def _by_rank(planner: Planner, columns: dict[str, Prediction]) -> Table:
    def cells(each: Prediction, rank: int) -> tuple[str, ...]:
        held = each.ranks[rank]
        return (
            each.letters_of(rank),
            f"{held.busy_seconds / each.step_seconds:.0%}",
            in_units(held.memory_bytes),
        )

    def total(each: Prediction) -> tuple[str, ...]:
        verdict = "fits" if planner.fits(each) else f"{in_units(each.memory_bytes - planner.limit)} too much"
        return f"{each.step_seconds:.4g} s", "", verdict

    rows = [
        (str(rank), *(cell for each in columns.values() for cell in cells(each, rank)))
        for rank in range(planner.run.sizes.pp)
    ]
    rows.append(("Step", *(cell for each in columns.values() for cell in total(each))))
    return Table(("PP rank", *(heading for name in columns for heading in (name, "Busy", "Memory"))), rows)


def _advice(planner: Planner, plan: Plan) -> Iterator[str]:
    def beside_the_best(other: Prediction) -> str:
        longer = f"takes {other.step_seconds / plan.best.step_seconds - 1:.1%} longer"
        return f'"{other.placement.layout}", ' + (longer if planner.fits(other) else "doesn't fit")

    placement = plan.best.placement
    if other := plan.other_kind:
        what = "MTP" if placement.has_mtp else "the drafter" if placement.has_drafter else "the loss"
        verdict, kind = ("pays", "without") if is_bare(placement) else ("does not pay", "with")
        comparison = f"the best layout {kind} one, {beside_the_best(other)}"
        yield f"A stage for {what} without decoder layers {verdict}: {comparison}."
    if other := plan.other_loss_stage:
        yield (
            f'With mtp.loss_stage: {other.placement.mtp_loss_stage}, "{other.placement.layout}" would take '
            f"{1 - other.step_seconds / plan.best.step_seconds:.1%} less time. mtp.loss_stage: auto allows it."
        )
    if other := plan.portable:
        yield (
            "Megatron-LM and ms-swift can't train m in a later chunk of the first rank. The best layout for them, "
            f"{beside_the_best(other)}."
        )
    if plan.other_kind or plan.other_loss_stage or plan.portable:
        yield ""
