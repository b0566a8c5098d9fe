"""`mcore-qwen35 plan`"""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from mcore_qwen35.architecture.values import problem_of
from mcore_qwen35.config.cuda_environment import set_cuda_environment
from mcore_qwen35.config.loading import load_config
from mcore_qwen35.config.run import Run, resolve_run
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.files import write_whole
from mcore_qwen35.runtime.hub_store import share_hub_calls
from mcore_qwen35.runtime.launch import global_rank, launched_ranks, run_command_on_ranks
from mcore_qwen35.sources.hub import pass_answers_to_ranks

if TYPE_CHECKING:
    from mcore_qwen35.planning.costs.measurements import Measurements
    from mcore_qwen35.planning.costs.workload import Rows

_SEQUENCES_A_RANK = 4


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the pipeline's timeline")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", action="store_true", help="measure costs here, in place of estimates")
    source.add_argument("--costs", type=Path, metavar="FILE", help="use costs that were measured before")
    parser.add_argument("--save-costs", type=Path, metavar="FILE", help="keep what --profile measures")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--vp", type=int, metavar="N", help="search only layouts with N stages on each rank")
    scope.add_argument("--no-search", action="store_true", help="only predict the config's own layout")
    scope.add_argument("--sizes", action="store_true", help="rank TP, PP and EP even though the config gives them")
    parser.add_argument("--supervised", type=float, metavar="SHARE", help="of tokens that have a loss; default 1")
    parser.add_argument("--document-length", type=int, metavar="N", help="in a pack; default: the whole sequence")


def run(arguments: Namespace) -> int:
    if arguments.profile:
        share_hub_calls()
    else:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its matrices are small, and threads only slow them
    from mcore_qwen35.planning.costs.measurements import read_measurements

    _check_options(arguments)
    config = load_config(arguments.config, arguments.overrides)
    if arguments.profile:
        set_cuda_environment(config)
    if arguments.document_length and not config.data.packing:
        raise UserError("--document-length describes packs, and data.packing is false. Remove one of the two.")
    world = config.cluster.world_size
    ranks_sizes = arguments.sizes or (_leaves_sizes_open(config) and not (arguments.vp or arguments.no_search))
    if ranks_sizes:  # the config's own sizes need not work on this many ranks
        config = config.model_copy(update={"cluster": config.cluster.model_copy(update={"world_size": None})})
    job = resolve_run(config)
    world = world or job.sizes.world
    measured = read_measurements(arguments.costs) if arguments.costs else None
    rows = _rows(arguments, measured)
    if arguments.profile:
        from mcore_qwen35.profiling.place import check_ranks, local_ranks

        check_ranks(job, count := launched_ranks() or local_ranks(job, world))
        if count > 1 and not launched_ranks():
            pass_answers_to_ranks()
            return run_command_on_ranks(arguments.words, count)
        measured = _profile(job, rows, arguments.save_costs)
    if global_rank() == 0:
        _plan(job, world if ranks_sizes else None, measured, rows, arguments)
    return 0


def _leaves_sizes_open(config: RunConfig) -> bool:
    parallel = config.parallel
    sizes = {f"{name}_model_parallel_size" for name in ("tensor", "pipeline", "expert")}
    is_open = not sizes & parallel.model_fields_set and parallel.pipeline_model_parallel_layout in (None, "auto")
    return is_open and (config.cluster.world_size or 1) > 1


def _check_options(arguments: Namespace) -> None:
    """Refuses bad options before any time is spent on measuring."""
    if arguments.save_costs and not arguments.profile:
        raise UserError("--save-costs keeps what --profile measures. Add --profile.")
    if arguments.vp is not None and arguments.vp < 1:
        raise UserError(f"--vp is {arguments.vp}: it must be at least 1.")
    others = [path.resolve() for path in (arguments.config, arguments.costs) if path]
    for option, path in (("--save-costs", arguments.save_costs), ("--svg", arguments.svg)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UserError(f"{option}: {path} must name a file in a folder that exists.")
        if path and path.resolve() in others:
            raise UserError(f"{option}: {path} is another file of this command, and would be lost. Name a new one.")
        others += [path.resolve()] if path else []


def _rows(arguments: Namespace, measured: "Measurements | None") -> "Rows":
    from mcore_qwen35.planning.costs.workload import Rows

    default = measured.work.rows if measured else Rows()
    given = {name: value for name in Rows.model_fields if (value := getattr(arguments, name)) is not None}
    try:
        return Rows.model_validate(default.model_dump() | given)
    except ValidationError as error:
        first = error.errors()[0]
        option = "--" + str(first["loc"][0]).replace("_", "-")
        raise UserError(f"{option} is {first['input']}: {problem_of(first)}.") from None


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
        from mcore_qwen35.profiling.profile import profile

        measured = profile(job, rows, device)
    dist.destroy_process_group()
    if destination and global_rank() == 0:
        _write("--save-costs", destination, measured.model_dump_json(indent=2) + "\n")
    return measured


def _plan(job: Run, world: int | None, measured: "Measurements | None", rows: "Rows", arguments: Namespace) -> None:
    """With `world`, the sizes for that many ranks are ranked first."""
    from mcore_qwen35.planning import auto, report
    from mcore_qwen35.planning.caveats import caveats, link_caveats
    from mcore_qwen35.planning.costs.measurements import measured_costs
    from mcore_qwen35.planning.plan import describe, make_plan
    from mcore_qwen35.planning.planner import Planner
    from mcore_qwen35.planning.ranking import rank_sizes

    note = partial(print, file=sys.stderr)
    named, ranking, batch = job.config.cluster.device, [], {}
    if not (named or measured):
        note(f"cluster.device is not given, so the estimates are for {auto.DEFAULT_DEVICE.name}.")
    any_costs = auto.costs_for_any_sizes(measured, named, rows)
    costs_of = (lambda other: measured_costs(measured, other, rows, named)) if measured else any_costs
    if world and "global_batch_size" not in job.config.train.model_fields_set:
        batch = {"train.global_batch_size": _SEQUENCES_A_RANK * world * job.sizes.micro_batch}
        note(f"train.global_batch_size is not given, so the plan is for {batch['train.global_batch_size']}.")
    if world and measured and not named:
        note("Only the TP and EP that were measured are weighed. cluster.device would scale the costs to others.")
    if world:
        ranking = rank_sizes(job, world, costs_of, batch)
    planner = ranking[0].planner if ranking else Planner(job, costs_of(job))
    plan = describe(planner) if arguments.no_search else make_plan(planner, any_costs, arguments.vp)
    warnings = caveats(planner.run, planner.pricing.costs) + (link_caveats(planner.run, measured) if measured else [])
    for line in warnings:
        note(line)
    if arguments.svg:
        from mcore_qwen35.planning.picture import timeline_svg

        title = f"Simulated: {job.source.name} at {planner.run.sizes}. Costs are {planner.pricing.costs}."
        _write("--svg", arguments.svg, timeline_svg(report.compared(plan, not arguments.no_search), title))
    if arguments.json:
        print(json.dumps(report.as_json(planner, plan, ranking, warnings), indent=2))
        return
    from mcore_qwen35.runtime.console import say, show_table

    for part in report.as_text(planner, plan, ranking, not arguments.no_search):
        say(part) if isinstance(part, str) else show_table(*part)
