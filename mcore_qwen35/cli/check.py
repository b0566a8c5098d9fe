"""`mcore-qwen35 check`"""

import contextlib
import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_qwen35.cli.rows import read_rows
from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.console import note, say, show_table
from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.auto import costs_for_any_sizes, settle_by_estimates
from mcore_qwen35.planner.costs.workload import Rows, imbalance_of
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.rehearsal.record import Request
from mcore_qwen35.planner.rehearsal.report import as_text, with_records
from mcore_qwen35.planner.rehearsal.verdict import rehearse_as, require_fit
from mcore_qwen35.planner.remedies import memory_warning
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import Run, resolve_run
from mcore_qwen35.trainer.config.without_te import without_transformer_engine
from mcore_qwen35.trainer.monitoring.display import show_layout
from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint

_DEEP_EP_BACKENDS = ("deepep", "hybridep")  # of the flex dispatcher. The virtual GPU has stand-ins for them.


def run(arguments: Namespace) -> int:
    job = resolve_run(load_config(arguments.config, arguments.overrides))
    rows = read_rows(arguments, job.config)
    for line in job.warnings():
        note(line)
    if job.open_keys:
        job = settle_by_estimates(job, newest_checkpoint(job.output_dir), note, rows, must_fit=not arguments.rehearse)
    request = _request(arguments, job, rows)
    if request and arguments.imbalance is not None:
        job = job.varied({"cluster.expert_imbalance": request.imbalance})
    with contextlib.redirect_stdout(sys.stderr):
        built, report = _inspect(job)
    costs_of = costs_for_any_sizes(None, job.config.cluster.device, rows)
    if not arguments.json:
        _show(job, report)
    records = rehearse_as(job, replace(request, run=built), costs_of) if request else []
    if arguments.json:
        limit = Planner(job, costs_of(job)).limit
        print(json.dumps(with_records(report, job.sizes.microbatches, records, limit), indent=2))
    elif records:
        for part in as_text(job.sizes.microbatches, records):
            if isinstance(part, str):
                say(part)
            else:
                show_table(*part)
    if records:
        note(require_fit(job, records, costs_of))
    else:
        _check_state(job.config.cluster.device, report)
        warning = memory_warning(job, costs_of)
        if warning:
            note(warning)
    return 0


def _request(arguments: Namespace, job: Run, rows: Rows) -> Request | None:
    """Returns the rehearsal that the command asks for, if any."""
    if not arguments.rehearse:
        for option, value in (("--imbalance", arguments.imbalance), ("--pipeline-ranks", arguments.pipeline_ranks)):
            if value is not None:
                raise UserError(f"{option} is for a rehearsal. Add --rehearse.")
        return None
    backend = _flex_backend(job.config.megatron)
    if backend not in (None, *_DEEP_EP_BACKENDS):
        raise UserError(
            f"A rehearsal has no stand-in for the flex dispatcher's {backend} backend. "
            "Rehearse with megatron.moe_flex_dispatcher_backend=deepep."
        )
    ranks: Iterable[int] = range(job.sizes.pp)
    written = arguments.pipeline_ranks
    if written is not None:
        if not re.fullmatch(r"[0-9]{1,6}(, ?[0-9]{1,6})*", written):
            raise UserError(f"--pipeline-ranks is {written!r}. Write numbers with commas between them, such as 0,7.")
        ranks = sorted(set(map(int, written.split(","))))
    imbalance = imbalance_of(job) if arguments.imbalance is None else arguments.imbalance
    return Request(job, tuple(ranks), rows, imbalance)


def _flex_backend(megatron: dict[str, Any]) -> str | None:
    if megatron.get("moe_token_dispatcher_type") != "flex":
        return None
    return megatron.get("moe_flex_dispatcher_backend", "deepep")


def _as_built_here(job: Run) -> Run:
    """Returns the run on the torch backend if Transformer Engine is absent here. Its cluster may well have it."""
    from mcore_qwen35.compat.versions import HAS_EXPERT_OVERLAP
    from mcore_qwen35.trainer.settings import check_without_transformer_engine

    if job.config.model.backend == "torch" or is_installed("transformer_engine"):
        return job
    check_without_transformer_engine(job)
    built, left_out = without_transformer_engine(job, HAS_EXPERT_OVERLAP)
    if left_out or job.config.model.backend != "auto":
        without = f", without {', '.join(left_out)}" if left_out else ""
        needed = "Transformer Engine"
        if "megatron.overlap_moe_expert_parallel_comm" in left_out:
            needed += ", and megatron-core 0.19.2 or later"
        note(
            f"warning: Transformer Engine is absent here, so the torch backend stands in for it{without}. "
            f"The run itself needs {needed}."
        )
    return built


def _inspect(job: Run) -> tuple[Run, dict[str, Any]]:
    """Returns the run as this machine can build it, and the report."""
    from mcore_qwen35.compat.device import start_meta

    if _flex_backend(job.config.megatron) in _DEEP_EP_BACKENDS and not is_installed("deep_ep"):
        from mcore_qwen35.planner.virtual_gpu.virtual_gpu import provide_deep_ep

        provide_deep_ep()
        note("warning: DeepEP is absent here, so a stand-in takes its place. The run itself needs DeepEP.")
    start_meta(with_transformer_engine=job.config.model.backend != "torch")
    from mcore_qwen35.planner.inspection import count_stages, count_vision
    from mcore_qwen35.trainer.settings import megatron_settings

    built = _as_built_here(job)
    settings = megatron_settings(built, "meta")
    if job.config.model.backend == "auto":
        note(f"model.backend: auto chose {settings.backend}")
    _check_files(job)
    counts = count_stages(job, settings)

    parameters = {
        "language_model": sum(count.language_model for count in counts.values()),
        "mtp": sum(count.mtp for count in counts.values()),
        "vision": count_vision(job.source.config),
    }
    if job.standalone:
        parameters[job.standalone.name] = job.standalone.size
    ranks_per_stage = job.sizes.world // job.sizes.pp
    ranks = []
    for pp_rank in range(job.sizes.pp):
        plans = job.placement.stages_of(pp_rank)
        ranks.append(
            {
                "pp_rank": pp_rank,
                "pipeline_rank": pp_rank,
                "first_rank": pp_rank * ranks_per_stage,
                "last_rank": (pp_rank + 1) * ranks_per_stage - 1,
                "holds": [plan.describe() for plan in plans],
                "parameters": sum(counts[plan].held for plan in plans),
                "state_bytes": sum(counts[plan].state_bytes for plan in plans),
            }
        )
    report = {
        "backend": settings.backend,
        "world_size": job.sizes.world,
        "layout": str(job.placement.layout),
        "parameters": parameters,
        "ranks": ranks,
    }
    return built, report


def _check_files(job: Run) -> None:
    """The check often runs away from the cluster's files, so an absent one is only a warning."""
    from mcore_qwen35.model.vision.tower import tower_shapes
    from mcore_qwen35.trainer.data.datasets import absent_files
    from mcore_qwen35.weights.drafters.files import stored_drafter
    from mcore_qwen35.weights.hf.folder import HuggingFaceWeights, stored_tower

    for line in absent_files(job):
        note(f"warning: {line}")
    drafter = job.standalone
    if drafter and drafter.settings.path and Path(drafter.settings.path).expanduser().is_dir():
        stored_drafter(drafter)

    model = job.config.model
    source = job.source
    if model.init != "pretrained" or source.kind in ("hub", "checkpoint"):
        return
    if not source.folder or not any(source.folder.glob("*.safetensors")):
        note(f"warning: model.path: {source.name} has no weights, which model.init: pretrained needs.")
        return
    needs_mtp = job.placement.has_mtp and model.init_mtp == "pretrained"
    found = HuggingFaceWeights(source.folder, source.config, job.architecture, needs_mtp, source.adapter)
    if job.vision:
        stored_tower(source.folder, found.weights, tower_shapes(job.vision.config))


def _show(job: Run, report: dict[str, Any]) -> None:
    show_layout(job.placement, job.sizes)
    rows = [
        (
            rank["pp_rank"],
            f"{rank['first_rank']}-{rank['last_rank']}",
            f"{rank['parameters']:,}",
            f"{rank['state_bytes'] / 2**30:.2f} GiB",
        )
        for rank in report["ranks"]
    ]
    say("")
    show_table(("PP rank", "Ranks", "Parameters on each", "Weights, gradients and optimizer"), rows)
    counts = report["parameters"]
    tower = "held only with images: to count it, set data.images: true"
    if job.vision:
        tower = "trained" if job.config.train.trainable.vision == "full" else "not trained"
    vision = f", {counts['vision']:,} vision ({tower})" if counts["vision"] else ""
    say(f"\nParameters: {counts['language_model']:,} language model, {counts['mtp']:,} MTP{vision}")
    if job.standalone:
        say(f"The {job.standalone.title} drafter takes the MTP head's place. It has {job.standalone}")
    say(f"Every stage builds with the {report['backend']} backend.")


def _check_state(device: Device | None, report: dict[str, Any]) -> None:
    """Refuses a job whose weights, gradients and optimizer state alone overflow the device."""
    fullest = max(report["ranks"], key=lambda rank: rank["state_bytes"])
    needed = fullest["state_bytes"] / 2**30
    if device and needed > device.memory_gib:
        raise UserError(
            f"PP rank {fullest['pp_rank']} needs {needed:.1f} GiB before any activation, "
            f"and cluster.device {device.name} has {device.memory_gib:g}. "
            "Raise PP, EP, TP or the world size, or offload the optimizer. `plan` says which is enough."
        )
