"""`mcore-qwen35 check`"""

import contextlib
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from mcore_qwen35.config.loading import load_config
from mcore_qwen35.config.run import Run, resolve_run
from mcore_qwen35.errors import UserError
from mcore_qwen35.planning.auto import settle_by_estimates
from mcore_qwen35.runtime.console import note, say, show_table
from mcore_qwen35.sources.checkpoints import newest_checkpoint
from mcore_qwen35.training.display import show_layout


def run(arguments: Namespace) -> int:
    job = resolve_run(load_config(arguments.config, arguments.overrides))
    if job.open_keys:
        job = settle_by_estimates(job, newest_checkpoint(job.output_dir), note)
    with contextlib.redirect_stdout(sys.stderr):
        report = _inspect(job)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _show(job, report)
    _check_memory(job, report)
    return 0


def _inspect(job: Run) -> dict[str, Any]:
    from mcore_qwen35.compat.device import start_meta

    start_meta(with_transformer_engine=job.config.model.backend != "torch")
    from mcore_qwen35.training.inspection import count_stages, count_vision
    from mcore_qwen35.training.settings import megatron_settings

    settings = megatron_settings(job, "meta")
    if job.config.model.backend == "auto":
        note(f"model.backend: auto chose {settings.backend}")
    _check_files(job)
    counts, each = count_stages(job, settings), job.sizes.world // job.sizes.pp
    return {
        "backend": settings.backend,
        "world_size": job.sizes.world,
        "layout": str(job.placement.layout),
        "parameters": {
            "language_model": sum(count.language_model for count in counts.values()),
            "mtp": sum(count.mtp for count in counts.values()),
            "vision": count_vision(job.source.config),
            **({job.standalone.name: job.standalone.size} if job.standalone else {}),
        },
        "ranks": [
            {
                "pp_rank": pp_rank,
                "first_rank": pp_rank * each,
                "last_rank": (pp_rank + 1) * each - 1,
                "holds": [plan.describe() for plan in plans],
                "parameters": sum(counts[plan].held for plan in plans),
                "state_bytes": sum(counts[plan].state_bytes for plan in plans),
            }
            for pp_rank in range(job.sizes.pp)
            for plans in [job.placement.stages_of(pp_rank)]
        ],
    }


def _check_files(job: Run) -> None:
    """The check often runs away from the cluster's files, so an absent one is only a warning."""
    from mcore_qwen35.data.datasets import absent_files
    from mcore_qwen35.drafters.files import stored_drafter
    from mcore_qwen35.hf.folder import HuggingFaceWeights
    from mcore_qwen35.vision.tower import stored_tower, tower_shapes

    model, folder = job.config.model, job.source.folder
    for line in absent_files(job):
        note(f"warning: {line}")
    if (drafter := job.standalone) and drafter.settings.path and Path(drafter.settings.path).expanduser().is_dir():
        stored_drafter(drafter)
    if model.init == "pretrained" and job.source.kind not in ("hub", "checkpoint"):
        if folder and any(folder.glob("*.safetensors")):
            found = HuggingFaceWeights(
                folder, job.source.config, job.architecture, job.placement.has_mtp and model.init_mtp == "pretrained"
            )
            if job.vision:
                stored_tower(folder, found.weights, tower_shapes(job.vision.config))
        else:
            note(f"warning: model.path: {job.source.name} has no weights, which model.init: pretrained needs.")


def _show(job: Run, report: dict[str, Any]) -> None:
    show_layout(job)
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
    counts, tower = report["parameters"], "held only with images: to count it, set data.images: true"
    if job.vision:
        tower = "trained" if job.config.train.trainable.vision == "full" else "not trained"
    vision = f", {counts['vision']:,} vision ({tower})" * (counts["vision"] > 0)
    say(f"\nParameters: {counts['language_model']:,} language model, {counts['mtp']:,} MTP{vision}")
    if job.standalone:
        say(f"The {job.standalone.title} drafter takes the MTP head's place. It has {job.standalone}")
    say(f"Every stage builds with the {report['backend']} backend. Activations need more memory: see `plan`.")


def _check_memory(job: Run, report: dict[str, Any]) -> None:
    device, fullest = job.config.cluster.device, max(report["ranks"], key=lambda rank: rank["state_bytes"])
    if device and (needed := fullest["state_bytes"] / 2**30) > device.memory_gib:
        raise UserError(
            f"PP rank {fullest['pp_rank']} needs {needed:.1f} GiB before any activation, "
            f"and cluster.device {device.name} has {device.memory_gib:g}. "
            "Raise PP, EP, TP or the world size, or offload the optimizer. `plan` says which is enough."
        )
