"""Exports a checkpoint as a Hugging Face folder."""

import contextlib
from pathlib import Path

from mcore_qwen35.architecture.trainable import VISION_PREFIX
from mcore_qwen35.hf.export import ExportPlan, Progress, write_model
from mcore_qwen35.hf.export_folder import check_destination, replacing
from mcore_qwen35.lora.table import Merged
from mcore_qwen35.sources.checkpoints import Checkpoint
from mcore_qwen35.weights.checkpoint_files import CheckpointTensors


def export(checkpoint: Checkpoint, destination: Path, progress: Progress, source: Path | None = None) -> None:
    manifest, origin = checkpoint.manifest, checkpoint.manifest.origin.moved_to(source)
    check_destination(destination, (checkpoint.folder, origin.folder, origin.adapter))
    with contextlib.closing(CheckpointTensors(checkpoint.folder, origin)) as tensors:
        # A run of no steps was asked to convert, so it gets plain weights.
        untouched = checkpoint.trunk_is_untouched and max(manifest.optimizer_steps, manifest.iteration) > 0
        tower = tensors.shapes_under(VISION_PREFIX)
        plan = ExportPlan(checkpoint.model_config(), origin, checkpoint.has_mtp, untouched, tower)
        with replacing(destination, manifest.iteration) as folder:
            merged = Merged.of(tensors, checkpoint, plan.model)
            write_model(plan, merged, tensors.dtype_of, checkpoint.model_folder, folder, progress)
