"""`mcore-qwen35 plan`"""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcore_qwen35.cli.rows import add_row_options, read_rows
from mcore_qwen35.console import global_rank, launched_ranks, note, say, show_table
from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.choices import SIZE_KEYS, WORLD, Changes, arithmetic_changes, is_given
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.loading import config_of, load_document
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run, resolve_run
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls
from mcore_qwen35.trainer.runtime.launch import run_command_on_ranks
from mcore_qwen35.weights.files import write_whole
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks

if TYPE_CHECKING:
    from mcore_qwen35.planner.costs.measurements import Measurements
    from mcore_qwen35.planner.costs.workload import Rows

_SEQUENCES_A_RANK = 4
_BATCH = "train.global_batch_size"
_WORTH_SAYING = 0.97  # of the time of the job as it stands


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the pipeline's timeline")
    parser.add_argument("--yaml", type=Path, metavar="FILE", help="also write the planned config there")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", action="store_true", help="measure costs here, in place of estimates")
    source.add_argument("--costs", type=Path, metavar="FILE", help="use costs that were measured before")
    parser.add_argument("--save-costs", type=Path, metavar="FILE", help="keep what --profile measures")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--vp", type=int, metavar="N", help="search only layouts with N stages on each rank")
    scope.add_argument("--no-search", action="store_true", help="only predict the config's own layout")
    scope.add_argument("--sizes", action="store_true", help="search TP, PP and EP even though the config gives them")
    add_row_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.profile:
        share_hub_calls()
    else:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its matrices are small, and threads only slow them
    from mcore_qwen35.planner.costs.measurements import read_measurements

    _check_options(arguments)
    config = config_of(document := load_document(arguments.config, arguments.overrides), arguments.config)
    if arguments.profile:
        set_cuda_environment(config)
    job, given = _starting_point(config, arguments)
    world = given.get(WORLD, job.sizes.world)
    measured = read_measurements(arguments.costs) if arguments.costs else None
    rows = read_rows(arguments, config, measured.work.rows if measured else None)
    if arguments.profile:
        from mcore_qwen35.planner.profiling.place import check_ranks, local_ranks

        check_ranks(job, count := launched_ranks() or local_ranks(job, world))
        if count > 1 and not launched_ranks():
            pass_answers_to_ranks()
            return run_command_on_ranks(arguments.words, count)
        measured = _profile(job, rows, arguments.save_costs)
    if global_rank() == 0:
        _plan(job, given, document, measured, rows, arguments)
    return 0


def _starting_point(config: RunConfig, arguments: Namespace) -> tuple[Run, Changes]:
    """Returns the run, and what every job that is searched for changes in it. With nothing, the job stands as it is."""
    from mcore_qwen35.planner.prediction import MAX_STAGES

    world, train = config.cluster.world_size, config.train
    has_pipeline = is_given(config, SIZE_KEYS["PP"]) or config.parallel.pipeline_model_parallel_layout not in (
        None,
        "auto",
    )
    if not arguments.sizes and (has_pipeline or (world or 1) == 1 or arguments.vp or arguments.no_search):
        return resolve_run(config), {}
    # The config's own sizes need not work on this many ranks, nor with this batch.
    batch = train.global_batch_size
    cluster = config.cluster.model_copy(update={"world_size": None})
    expert_ranks = config.parallel.expert_model_parallel_size * config.parallel.expert_tensor_parallel_size
    any_batch = train.model_copy(update={"global_batch_size": train.micro_batch_size * expert_ranks * MAX_STAGES})
    job = resolve_run(config.model_copy(update={"cluster": cluster, "train": any_batch}))
    world = world or job.sizes.world
    if not is_given(config, _BATCH):
        batch = _SEQUENCES_A_RANK * world * train.micro_batch_size
        note(f"{_BATCH} is not given, so the plan is for {batch}.")
    return job, {WORLD: world, _BATCH: batch}


def _check_options(arguments: Namespace) -> None:
    """Refuses bad options before any time is spent on measuring."""
    if arguments.save_costs and not arguments.profile:
        raise UserError("--save-costs keeps what --profile measures. Add --profile.")
    if arguments.vp is not None and arguments.vp < 1:
        raise UserError(f"--vp is {arguments.vp}: it must be at least 1.")
    others = [path.resolve() for path in (arguments.config, arguments.costs) if path]
    for option, path in (("--save-costs", arguments.save_costs), ("--svg", arguments.svg), ("--yaml", arguments.yaml)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UserError(f"{option}: {path} must name a file in a folder that exists.")
        if path and path.resolve() in others:
            raise UserError(f"{option}: {path} is another file of this command, and would be lost. Name a new one.")
        others += [path.resolve()] if path else []


def _write(option: str, path: Path, text: str) -> None:
    try:
        write_whole(path, text)
    except PermissionError as error:
        raise UserError(f"{option}: can't write {path}: {error.strerror}.") from None


def _profile(job: Run, rows: "Rows", destination: Path | None) -> "Measurements":
    import torch.distributed as dist

    from mcore_qwen35.compat.device import start_device

    with contextlib.redirect_stdout(sys.stderr):
        device = start_device()
        from mcore_qwen35.planner.profiling.profile import profile

        measured = profile(job, rows, device)
    dist.destroy_process_group()
    if destination and global_rank() == 0:
        _write("--save-costs", destination, measured.model_dump_json(indent=2) + "\n")
    return measured


def _plan(
    job: Run,
    given: Changes,
    document: dict[str, Any],
    measured: "Measurements | None",
    rows: "Rows",
    arguments: Namespace,
) -> None:
    from mcore_qwen35.planner import auto, report
    from mcore_qwen35.planner.caveats import caveats, link_caveats
    from mcore_qwen35.planner.costs.measurements import measured_costs
    from mcore_qwen35.planner.document import all_choices, as_yaml, with_choices
    from mcore_qwen35.planner.plan import describe, make_plan, require_interleaving
    from mcore_qwen35.planner.planner import Planner
    from mcore_qwen35.planner.ranking import JobSearch
    from mcore_qwen35.planner.remedies import as_overrides

    named, ranking, faster = job.config.cluster.device, [], []
    if not (named or measured):
        note(f"cluster.device is not given, so the estimates are for {auto.DEFAULT_DEVICE.name}.")
    if given and measured and not named:
        note("Only the TP and EP that were measured are weighed. cluster.device would scale the costs to others.")
    any_costs = auto.costs_for_any_sizes(measured, named, rows)
    costs_of = (lambda other: measured_costs(measured, other, rows, named)) if measured else any_costs
    sizes = [
        name
        for name, key in SIZE_KEYS.items()
        if (arguments.sizes and name != "CP") or (not is_given(job.config, key) and (name != "PP" or given))
    ]
    if not given:
        require_interleaving(planner := Planner(job, costs_of(job)), arguments.vp)
    if given or not (arguments.no_search or planner.has_room(arguments.vp)):
        search = JobSearch(job, costs_of, given, sizes, arguments.vp)
        if not (ranking := search.fastest()):
            raise search.nothing_fits(any_costs)
        planner = ranking[0].planner
    plan = describe(planner) if arguments.no_search else make_plan(planner, any_costs, arguments.vp)
    if not (ranking or arguments.vp or arguments.no_search):
        faster = JobSearch(job, costs_of, {}, sizes, None).fastest(1, _WORTH_SAYING * plan.best.step_seconds)
    choices = all_choices(ranking[0].changes if ranking else {}, plan.best)
    text = as_yaml(job, document, choices)
    if arguments.yaml:
        _write("--yaml", arguments.yaml, text)
    warnings = caveats(planner.run, planner.pricing.costs) + (link_caveats(planner.run, measured) if measured else [])
    for line in warnings:
        note(line)
    if arguments.svg:
        from mcore_qwen35.planner.picture import timeline_svg

        title = f"Simulated: {job.source.name} at {planner.run.sizes}. Costs are {planner.pricing.costs}."
        _write("--svg", arguments.svg, timeline_svg(report.compared(plan, not arguments.no_search), title))
    if arguments.json:
        chosen = {
            "overrides": choices,
            "changes_arithmetic": arithmetic_changes(job, choices),
            "config": with_choices(document, choices),
            "faster": report.job_as_json(faster[0]) if faster else None,
        }
        print(json.dumps(report.as_json(planner, plan, ranking, warnings) | chosen, indent=2, default=str))
        return
    for part in report.as_text(planner, plan, ranking, not arguments.no_search):
        say(part) if isinstance(part, str) else show_table(*part)
    for changes, _, best in faster:
        marks = "".join(
            f" That changes the arithmetic: {why}." for why in set(arithmetic_changes(job, changes).values())
        )
        own = {key: getattr(job.sizes, name.lower()) for name, key in SIZE_KEYS.items()}
        changes = {key: value for key, value in changes.items() if own.get(key) != value}
        say(
            f"With {as_overrides(changes | {LAYOUT_KEY: str(best.placement.layout)})}, a step would take "
            f"{1 - best.step_seconds / plan.best.step_seconds:.0%} less time.{marks}\n"
        )
    say(text.rstrip("\n"))
