"""`mcore-qwen35 plan`

Modules that import numpy or torch are imported late, so that `run` can first set the environment that they read.
"""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mcore_qwen35.cli.rows import add_row_options, read_rows
from mcore_qwen35.console import global_rank, launched_ranks, note, say, show_table
from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.choices import SIZE_KEYS, WORLD, Changes, is_given, numerical_changes
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.loading import config_of, load_document
from mcore_qwen35.trainer.config.run import Run, resolve_run
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls
from mcore_qwen35.trainer.runtime.launch import run_command_on_ranks
from mcore_qwen35.weights.files import write_whole
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks

if TYPE_CHECKING:
    from mcore_qwen35.planner.costs.measurements import Measurements
    from mcore_qwen35.planner.costs.workload import Rows
    from mcore_qwen35.planner.plan import Plan
    from mcore_qwen35.planner.planner import Planner
    from mcore_qwen35.planner.remedies import PlannedJob

_SEQUENCES_A_RANK = 4
_BATCH = "train.global_batch_size"
_WORTH_SAYING = 0.97  # of the time of the job as it stands


class _Outcome(NamedTuple):
    planner: "Planner"  # of the job that is planned
    plan: "Plan"
    ranking: list["PlannedJob"]  # the fastest jobs, if more than the layout was searched; the first is planned
    faster: "PlannedJob | None"  # than a job that was planned as it stands
    by_gpus: Sequence["PlannedJob"] = ()  # with --fewest-gpus; the first is planned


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
    scope.add_argument("--fewest-gpus", action="store_true", help="search the number of GPUs, and TP, PP and EP")
    parser.add_argument("--tokens", type=float, metavar="N", help="to store, with data.hidden_states; default 1e9")
    add_row_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.profile:
        share_hub_calls()
    else:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its matrices are small, and threads only slow them
    from mcore_qwen35.planner.costs.measurements import read_measurements

    _check_options(arguments)
    document = load_document(arguments.config, arguments.overrides)
    config = config_of(document, arguments.config)
    _check_options_for_a_store(config, arguments)
    if config.data.hidden_states:  # It has no layers to place, so it is priced as it is written.
        arguments.no_search = True
    if arguments.profile:
        set_cuda_environment(config)
    job, given = _starting_point(config, arguments)
    world = given.get(WORLD, job.sizes.world)
    measured = read_measurements(arguments.costs) if arguments.costs else None
    rows = read_rows(arguments, config, measured.work.rows if measured else None)
    if arguments.profile:
        from mcore_qwen35.planner.profiling.place import check_ranks, local_ranks

        ranks = launched_ranks() or local_ranks(job.sizes, world)
        check_ranks(job.sizes, ranks, job.config.cluster.device)
        if ranks > 1 and not launched_ranks():
            pass_answers_to_ranks()
            return run_command_on_ranks(arguments.words, ranks)
        measured = _profile(job, rows, arguments.save_costs)
    if global_rank() == 0:
        outcome = _search(config, job, given, measured, rows, arguments)
        _report(job, document, measured, outcome, arguments)
    return 0


def _starting_point(config: RunConfig, arguments: Namespace) -> tuple[Run, Changes]:
    """Returns the run, and the changes that every searched job has. With none, the run is planned as it stands."""
    from mcore_qwen35.planner.prediction import MAX_STAGES

    world = config.cluster.world_size
    train = config.train
    parallel = config.parallel
    has_pipeline = is_given(config, SIZE_KEYS["PP"]) or parallel.pipeline_model_parallel_layout not in (None, "auto")
    has_one_rank = world in (None, 1)
    searches_sizes = arguments.sizes or arguments.fewest_gpus
    if not searches_sizes and (has_pipeline or has_one_rank or arguments.vp or arguments.no_search):
        return resolve_run(config), {}

    # The config's own sizes need not work on this many ranks, nor with this batch.
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    any_world = config.cluster.model_copy(update={"world_size": None})
    any_batch = train.model_copy(update={"global_batch_size": train.micro_batch_size * expert_ranks * MAX_STAGES})
    job = resolve_run(config.model_copy(update={"cluster": any_world, "train": any_batch}))
    given = _given_on(config, world or job.sizes.world)
    if not is_given(config, _BATCH):
        batch = f"{_SEQUENCES_A_RANK} micro-batches a GPU" if arguments.fewest_gpus else given[_BATCH]
        note(f"{_BATCH} is not given, so the plan is for {batch}.")
    return job, given


def _given_on(config: RunConfig, world: int) -> Changes:
    """Returns the changes that every searched job on so many GPUs has."""
    train = config.train
    batch = train.global_batch_size if is_given(config, _BATCH) else _SEQUENCES_A_RANK * world * train.micro_batch_size
    return {WORLD: world, _BATCH: batch}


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
        if path:
            others.append(path.resolve())


def _check_options_for_a_store(config: RunConfig, arguments: Namespace) -> None:
    """Refuses the options that a run on stored hidden states can't take, and the one that only it takes."""
    if not config.data.hidden_states:
        if arguments.tokens is not None:
            raise UserError("--tokens is the size of a store of hidden states. Set data.hidden_states, or remove it.")
        return
    if arguments.tokens is not None and not 1 <= arguments.tokens < 2**63:
        raise UserError(f"--tokens is {arguments.tokens:g}: it must be a number of tokens, such as 5e8.")
    for name in ("profile", "costs", "sizes", "fewest_gpus"):
        if getattr(arguments, name):
            raise UserError(f"--{name.replace('_', '-')} is not supported with data.hidden_states. Remove it.")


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


def _sizes_to_search(config: RunConfig, all_sizes: bool, open_pipeline: bool) -> list[str]:
    """Returns the names of the parallel sizes that the config leaves open, or that `--sizes` opens."""
    names = []
    for name, key in SIZE_KEYS.items():
        is_open = not is_given(config, key) and (name != "PP" or open_pipeline)
        if is_open or (all_sizes and name != "CP"):
            names.append(name)
    return names


def _search(
    config: RunConfig, job: Run, given: Changes, measured: "Measurements | None", rows: "Rows", arguments: Namespace
) -> _Outcome:
    from mcore_qwen35.planner.auto import DEFAULT_DEVICE, costs_for_any_sizes
    from mcore_qwen35.planner.costs.measurements import measured_costs
    from mcore_qwen35.planner.costs.parts import Costs
    from mcore_qwen35.planner.costs.workload import Workload
    from mcore_qwen35.planner.fewest_gpus import jobs_by_gpus
    from mcore_qwen35.planner.plan import describe, make_plan, require_interleaving
    from mcore_qwen35.planner.planner import Planner
    from mcore_qwen35.planner.ranking import JobSearch

    device = job.config.cluster.device
    if not (device or measured):
        note(f"cluster.device is not given, so the estimates are for {DEFAULT_DEVICE.name}.")
    if given and measured and not device:
        note("Only the TP and EP that were measured are weighed. cluster.device would scale the costs to others.")
    # Remedies may scale measured costs by the default device. The plan itself scales them only by one that is named.
    remedy_costs = costs_for_any_sizes(measured, device, rows)

    def costs_of(variant: Run) -> Costs:
        if measured:
            return measured_costs(measured, Workload.of(variant, rows), variant.sizes, device)
        return remedy_costs(variant)

    sizes = _sizes_to_search(job.config, arguments.sizes or arguments.fewest_gpus, open_pipeline=bool(given))
    if arguments.fewest_gpus:
        jobs = jobs_by_gpus(job, costs_of, partial(_given_on, config), sizes, config.cluster.world_size)
        planner = jobs[0].planner
        return _Outcome(planner, make_plan(planner, remedy_costs), jobs[:1], None, jobs)
    if not given:
        planner = Planner(job, costs_of(job))
        require_interleaving(planner, arguments.vp)
        if arguments.no_search:
            return _Outcome(planner, describe(planner), [], None)
        if planner.has_room(arguments.vp):
            plan = make_plan(planner, remedy_costs, arguments.vp)
            faster = []
            if not arguments.vp:
                faster = JobSearch(job, costs_of, {}, sizes, None).fastest(1, _WORTH_SAYING * plan.best.step_seconds)
            return _Outcome(planner, plan, [], faster[0] if faster else None)

    search = JobSearch(job, costs_of, given, sizes, arguments.vp)
    ranking = search.fastest()
    if not ranking:
        raise search.nothing_fits(remedy_costs)
    planner = ranking[0].planner
    return _Outcome(planner, make_plan(planner, remedy_costs, arguments.vp), ranking, None)


def _report(
    job: Run, document: dict[str, Any], measured: "Measurements | None", outcome: _Outcome, arguments: Namespace
) -> None:
    from mcore_qwen35.planner import recommendation, report
    from mcore_qwen35.planner.auto import costs_for_any_sizes
    from mcore_qwen35.planner.fast_settings import choose_fast_settings
    from mcore_qwen35.planner.hidden_states import costs as hidden_states

    planner, plan, ranking, faster, by_gpus = outcome
    costs = planner.pricing.costs
    searched = not arguments.no_search
    choices = report.all_choices(ranking[0].changes if ranking else {}, plan.best.placement)
    costs_of = costs_for_any_sizes(measured, job.config.cluster.device, costs.work.rows)
    fast = choose_fast_settings(planner, plan.best, costs_of) if searched else None
    planned_config = report.as_yaml(job, document, choices)
    if arguments.yaml:
        _write("--yaml", arguments.yaml, planned_config)

    warnings = report.caveats(planner.run, costs)
    if measured:
        warnings += report.link_caveats(measured, planner.run.sizes.world, planner.run.config.cluster.device)
    for line in warnings:
        note(line)

    if arguments.svg:
        from mcore_qwen35.planner.picture import timeline_svg

        title = f"Simulated: {job.source.name} at {planner.run.sizes}. Costs are {costs}."
        _write("--svg", arguments.svg, timeline_svg(report.compared(plan, searched), title))

    store = None
    if job.config.data.hidden_states:
        tokens = int(arguments.tokens or hidden_states.DEFAULT_TOKENS)
        store = hidden_states.store_costs(planner, plan.best, costs.work.rows, tokens)

    if arguments.json:
        chosen = {
            "overrides": choices,
            "changes_arithmetic": numerical_changes(job, choices),
            "config": report.with_choices(document, choices),
            "faster": report.job_as_json(faster) if faster else None,
            "fast_settings": fast and {"overrides": fast.changes, "step_seconds": fast.prediction.step_seconds},
        }
        if store:
            chosen["hidden_states"] = asdict(store)
        if by_gpus:
            chosen |= recommendation.by_gpus_as_json(by_gpus)
        print(json.dumps(report.as_json(planner, plan, ranking, warnings) | chosen, indent=2, default=str))
        return
    title = "Recommended" if searched else "As written"
    if by_gpus:
        title = "On the fewest GPUs"
    parts: list[str | report.Table] = [*recommendation.recommendation(planner, plan.best, choices, fast, title)]
    if store:
        parts += hidden_states.as_text(store)
    if by_gpus:
        parts += recommendation.by_gpus_as_text(by_gpus)
    parts += report.as_text(planner, plan, ranking, searched)
    for part in parts:
        if isinstance(part, str):
            say(part)
        else:
            show_table(*part)
    if faster:
        say(report.faster_job_as_text(job, plan, faster))
    say(planned_config.rstrip("\n"))
