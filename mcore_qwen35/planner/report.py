"""What a user is shown of a plan: its caveats, its JSON, its lines and tables, and the config that it comes to."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import yaml

from mcore_qwen35.layout import Placement
from mcore_qwen35.planner.choices import SIZE_KEYS, Changes, numerical_changes
from mcore_qwen35.planner.costs.measurements import Measurements
from mcore_qwen35.planner.costs.options import Options, other_settings, read_options
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.planner.plan import Plan
from mcore_qwen35.planner.planner import Planner, is_bare
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import PlannedJob, as_overrides, in_units
from mcore_qwen35.planner.throughput import throughput_of
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, LOSS_STAGE_KEY, Run


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


# Caveats.


def caveats(run: Run, costs: Costs) -> list[str]:
    """Returns a warning for each thing that the run asks for, and that a plan leaves out or only approximates."""
    options = read_options(run.config)
    accounted_for = {"megatron.moe_token_dispatcher_type", "megatron.fp8", "megatron.fp8_recipe"}
    if costs.source != "estimated":
        accounted_for.update(costs.work.settings)
    ignored = [key for key in other_settings(run.config) if key not in accounted_for]
    modules = [name for name in options.selectively_recomputed if name == "core_attn"]
    recomputes_uniformly = options.recompute_granularity == "full" and options.recompute_method == "uniform"

    lines = []
    if ignored:
        lines.append(f"the plan takes no account of {', '.join(ignored)}.")
    if modules:
        lines.append(f"the plan takes no account of recomputing {', '.join(modules)}.")
    if recomputes_uniformly and options.recompute_num_layers > 1:
        lines.append("megatron-core before 0.17 refuses a stage whose layers recompute_num_layers doesn't divide.")
    if options.overlap_moe_expert_parallel_comm and not costs.expert_all_to_all:
        lines.append("measured costs don't tell the experts' all-to-all apart, so the plan hides none of it.")
    if costs.work.fp8_scaling and costs.source == "estimated":
        lines.append("the plan prices FP8's time, and takes its memory to be that of bf16.")
    if options.cuda_graph_impl != "none" and not options.graphed_modules:
        lines.append("megatron.cuda_graph_impl needs megatron.cuda_graph_modules, so the plan graphs nothing.")
    if options.graphed_modules:
        lines.append("the plan doesn't count the pool of memory that CUDA graphs keep.")
    if options.offloaded_modules:
        lines.append("the plan takes the copies of offloaded activations to cost no time.")
    if options.optimizer == "muon":
        lines.append("the plan gives Muon the memory of an unsharded Adam, which is up to half more, and its time.")
    if options.optimizer_cpu_offload:
        lines.append("the time of optimizer_cpu_offload is rough: it takes a rank's host to move 50 GB/s.")
    if run.vision:
        lines.append(
            "the plan counts the vision tower's memory for one image of the largest size in each sequence, and not "
            "its time. The first stage may need fewer layers."
        )
    if run.standalone:
        lines.append(
            f"the {run.standalone.title} drafter's time and activations are rough: they are worked out from the sizes "
            "of its weights, never measured, and leave out its attention's time and any recomputation."
        )
    return [f"warning: {line}" for line in lines]


def link_caveats(measured: Measurements, world: int, device: Device | None) -> list[str]:
    """Returns a warning if the links were measured among another number of ranks than the run's."""
    if measured.ranks == world:
        return []
    if device:
        transfers = f"estimated for {device.name}"
    elif measured.links:
        transfers = "taken to be as fast as between those"
    else:
        transfers = "taken to be free; cluster.device would give figures for them"
    ranks = "ranks" if measured.ranks > 1 else "rank"
    return [f"warning: the costs are from {measured.ranks} {ranks}, so transfers among {world} are {transfers}."]


# JSON.


def as_json(planner: Planner, plan: Plan, ranking: Sequence[PlannedJob], warnings: Sequence[str]) -> dict[str, Any]:
    costs = planner.pricing.costs
    sizes = planner.run.sizes

    def if_any(prediction: Prediction | None) -> dict[str, Any] | None:
        return _prediction_as_json(planner, prediction) if prediction else None

    return {
        **_prediction_as_json(planner, plan.best),
        "world_size": sizes.world,
        "global_batch_size": sizes.global_batch,
        "memory_limit_bytes": int(planner.limit),
        "expert_imbalance": costs.work.imbalance,
        "given": if_any(plan.given),
        "even": if_any(plan.even),
        "other_loss_stage": if_any(plan.other_loss_stage),
        "other_kind": if_any(plan.other_kind),
        "portable": if_any(plan.portable),
        "sizes": [job_as_json(job) for job in ranking],
        "costs": {
            "source": costs.source,
            "device": costs.device,
            "parts": {part: cost._asdict() for part, cost in costs.parts.items()},
        },
        "warnings": list(warnings),
    }


def job_as_json(job: PlannedJob) -> dict[str, Any]:
    return {
        "overrides": job.changes,
        "changes_arithmetic": numerical_changes(job.planner.run, job.changes),
        **_prediction_as_json(job.planner, job.best),
    }


def _prediction_as_json(planner: Planner, prediction: Prediction) -> dict[str, Any]:
    placement = prediction.placement
    return {
        "layout": str(placement.layout),
        "pipeline_model_parallel_size": placement.layout.pp_size,
        "virtual_pipeline_model_parallel_size": placement.layout.vp_size,
        "loss_stage": placement.mtp_loss_stage,
        "step_seconds": prediction.step_seconds,
        **asdict(throughput_of(planner, prediction)),
        "fits": planner.fits(prediction),
        "ranks": [
            {
                "pp_rank": number,
                "holds": [stage.describe() for stage in rank.stages],
                "busy_seconds": rank.busy_seconds,
                "memory_bytes": rank.memory_bytes,
                "weights_bytes": rank.weights,
                "gradients_bytes": rank.gradients,
                "optimizer_bytes": rank.optimizer,
                "activations_bytes": rank.activations,
                "copies_bytes": rank.copies,
            }
            for number, rank in enumerate(prediction.ranks)
        ],
    }


# Lines and tables.


def compared(plan: Plan, searched: bool) -> dict[str, Prediction]:
    """Returns the layouts that are shown side by side, by their headings."""
    named = {"Best": plan.best if searched else None, "Yours": plan.given, "Even split": plan.even}
    if not plan.best.placement.layout.has_trunk:
        named = {"Yours": plan.given}
    return {name: prediction for name, prediction in named.items() if prediction}


def as_text(planner: Planner, plan: Plan, ranking: Sequence[PlannedJob], searched: bool) -> Iterator[str | Table]:
    """Yields the plan's lines and tables.

    Args:
        ranking: The fastest jobs, if the search went beyond the layout. The plan is then the first's.
        searched: Whether layouts were searched, and not only the config's own predicted.
    """
    sizes = planner.run.sizes
    costs = planner.pricing.costs
    columns = compared(plan, searched)
    microbatches = "micro-batches" if sizes.microbatches > 1 else "micro-batch"
    yield f"Costs are {costs}. Steps are simulated."
    if ranking:
        yield from _ranking(ranking)
    yield f"\n{sizes}, world size {sizes.world}, {sizes.microbatches} {microbatches} a step."
    yield f"A rank's tensors may take {in_units(planner.limit)}.\n"
    yield "One micro-batch on the device, with nothing recomputed. A fused loss makes its gradients with the loss."
    yield _parts_table(costs)
    yield ""
    yield _comparison_table(planner, columns)
    yield ""
    yield _memory_table(next(iter(columns)), plan.best)
    yield ""
    yield from _advice(planner, plan)


def _parts_table(costs: Costs) -> Table:
    rows = []
    for part, cost in costs.parts.items():
        name = "moe" if part == "mlp" and costs.work.model.experts else part
        rows.append((name, f"{cost.forward * 1e3:,.2f}", f"{cost.backward * 1e3:,.2f}", in_units(cost.kept)))
    return Table(("Part", "Forward ms", "Backward ms", "Activations kept"), rows)


def _memory_table(name: str, prediction: Prediction) -> Table:
    rows = []
    for number, rank in enumerate(prediction.ranks):
        sizes = (rank.weights, rank.gradients, rank.optimizer, rank.activations, rank.copies)
        rows.append((number, *map(in_units, sizes)))
    return Table((f"{name}: PP rank", "Weights", "Gradients", "Optimizer", "Activations", "Of which copies"), rows)


def _comparison_table(planner: Planner, columns: dict[str, Prediction]) -> Table:
    """Each layout takes three columns. There is a row for each rank, and a last one for the whole step."""
    headings = ["PP rank"]
    rank_rows = [[str(rank)] for rank in range(planner.run.sizes.pp)]
    step_row = ["Step"]
    for name, prediction in columns.items():
        headings += [name, "Busy", "Memory"]
        for number, rank in enumerate(prediction.ranks):
            busy = rank.busy_seconds / prediction.step_seconds
            rank_rows[number] += [prediction.letters_of(number), f"{busy:.0%}", in_units(rank.memory_bytes)]
        excess = prediction.memory_bytes - planner.limit
        verdict = "fits" if planner.fits(prediction) else f"{in_units(excess)} too much"
        step_row += [f"{prediction.step_seconds:.4g} s", "", verdict]
    return Table(headings, [*rank_rows, step_row])


def _ranking(ranking: Sequence[PlannedJob]) -> Iterator[str | Table]:
    rows = []
    all_reasons: set[str] = set()
    for changes, planner, best in ranking:
        sizes = planner.run.sizes
        options = planner.pricing.options
        reasons = numerical_changes(planner.run, changes).values()
        all_reasons.update(reasons)
        mark = "*" if reasons else ""
        parallel = (sizes.tp, sizes.cp, sizes.pp, sizes.ep, sizes.dp, best.schedule.vp)
        optimizer = "offloaded" if options.optimizer_cpu_offload else f"{8 * options.exp_avg_dtype}-bit moments"
        step = f"{best.step_seconds:.4g} s{mark}"
        memory = in_units(best.memory_bytes)
        rows.append((*parallel, sizes.micro_batch, _recomputation(options), optimizer, step, memory))
    yield ""
    yield Table(("TP", "CP", "PP", "EP", "DP", "VP", "Micro-batch", "Recompute", "Optimizer", "Step", "Memory"), rows)
    if all_reasons:
        yield f"* It changes the arithmetic: {'; or '.join(sorted(all_reasons))}."
    yield f"\nThe rest is for the first: {as_overrides(ranking[0].changes) or 'the config as it stands'}"


def _recomputation(options: Options) -> str:
    if options.recompute_granularity == "full" and options.recompute_method == "block":
        return f"{options.recompute_num_layers} of a chunk's layers"
    return ", ".join(options.selectively_recomputed) or options.recompute_granularity or "none"


def _advice(planner: Planner, plan: Plan) -> Iterator[str]:
    def beside_the_best(other: Prediction) -> str:
        longer = other.step_seconds / plan.best.step_seconds - 1
        verdict = f"takes {longer:.1%} longer" if planner.fits(other) else "doesn't fit"
        return f'"{other.placement.layout}", {verdict}'

    if plan.other_kind:
        stage = f"A stage for {_head_name(plan.best.placement)} without decoder layers"
        if is_bare(plan.best.placement):
            yield f"{stage} pays: the best layout without one, {beside_the_best(plan.other_kind)}."
        else:
            yield f"{stage} does not pay: the best layout with one, {beside_the_best(plan.other_kind)}."
    if plan.other_loss_stage:
        other = plan.other_loss_stage
        yield (
            f'With mtp.loss_stage: {other.placement.mtp_loss_stage}, "{other.placement.layout}" would take '
            f"{1 - other.step_seconds / plan.best.step_seconds:.1%} less time. mtp.loss_stage: auto allows it."
        )
    if plan.portable:
        behind_embedding = plan.best.placement.has_head_behind_embedding
        lack = "train m in a later chunk of the first rank" if behind_embedding else "run the head's loss on m"
        yield f"Megatron-LM and ms-swift can't {lack}. The best layout for them, {beside_the_best(plan.portable)}."
    if plan.other_kind or plan.other_loss_stage or plan.portable:
        yield ""


def _head_name(placement: Placement) -> str:
    if placement.has_mtp:
        return "MTP"
    return "the drafter" if placement.has_drafter else "the loss"


def faster_job_as_text(run: Run, plan: Plan, faster: PlannedJob) -> str:
    """Names the overrides under which the run would be faster than its plan."""
    reasons = set(numerical_changes(run, faster.changes).values())
    marks = "".join(f" That changes the arithmetic: {why}." for why in reasons)
    own_sizes = {key: getattr(run.sizes, name.lower()) for name, key in SIZE_KEYS.items()}
    changes = {key: value for key, value in faster.changes.items() if own_sizes.get(key) != value}
    changes[LAYOUT_KEY] = str(faster.best.placement.layout)
    saved = 1 - faster.best.step_seconds / plan.best.step_seconds
    return f"With {as_overrides(changes)}, a step would take {saved:.0%} less time.{marks}\n"


# The user's config, with the plan's choices in it.


def all_choices(changes: Changes, placement: Placement) -> Changes:
    """Returns the changes, with the keys that give a run this placement."""
    choices = changes | {SIZE_KEYS["PP"]: placement.layout.pp_size, LAYOUT_KEY: str(placement.layout)}
    if placement.has_mtp:
        choices[LOSS_STAGE_KEY] = placement.mtp_loss_stage
    return choices


def with_choices(document: dict[str, Any], choices: Changes) -> dict[str, dict[str, Any]]:
    """Returns a config's sections with the choices in them. The model comes first, and the changed sections last."""
    changed = ["parallel", *(name.partition(".")[0] for name in choices)]
    unchanged = [section for section in document if section not in changed]
    sections = {}
    for section in ("model", *unchanged, *changed):
        sections[section] = {key: value for key, value in document.get(section, {}).items() if value is not None}
    for name, value in choices.items():
        section, _, key = name.partition(".")
        sections[section][key] = value
    return {section: values for section, values in sections.items() if values}


def as_yaml(run: Run, document: dict[str, Any], choices: Changes) -> str:
    """Returns the config with the choices in it, and a comment above each that changes the numerics."""
    reasons = numerical_changes(run, choices)
    lines = []
    for section, values in with_choices(document, choices).items():
        lines.append(f"{section}:\n")
        for key, value in values.items():
            why = reasons.get(f"{section}.{key}")
            if why:
                lines.append(f"  # This changes the arithmetic: {why}.\n")
            entry = yaml.safe_dump({key: value}, sort_keys=False, width=10**6)
            lines.append(textwrap.indent(entry, "  "))
    return "".join(lines)
