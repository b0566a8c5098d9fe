"""Exports a checkpoint as a Hugging Face folder."""

import contextlib
import hashlib
from pathlib import Path

from mcore_qwen35 import __version__
from mcore_qwen35.architecture.trainable import VISION_PREFIX
from mcore_qwen35.hf.export import ExportPlan, Progress, write_model
from mcore_qwen35.hf.export_folder import check_destination, replacing
from mcore_qwen35.hf.export_workers import default_workers
from mcore_qwen35.hf.tensor_writer import split_into_shards
from mcore_qwen35.lora.table import Merged
from mcore_qwen35.sources.checkpoints import MANIFEST, Checkpoint, Origin
from mcore_qwen35.weights.checkpoint_files import CheckpointTensors, sha256_of


def export(
    checkpoint: Checkpoint,
    destination: Path,
    progress: Progress,
    source: Path | None = None,
    workers: int | None = None,
) -> None:
    """`source` is where the run's first source is, if it has moved. An interrupted export of the same is resumed."""
    workers = workers or default_workers()
    manifest, origin = checkpoint.manifest, checkpoint.manifest.origin.moved_to(source)
    check_destination(destination, (checkpoint.folder, origin.folder, origin.adapter))
    with contextlib.closing(CheckpointTensors(checkpoint.folder, origin)) as tensors:
        # A run of no steps was asked to convert, so it gets plain weights.
        untouched = checkpoint.trunk_is_untouched and max(manifest.optimizer_steps, manifest.iteration) > 0
        tower = tensors.shapes_under(VISION_PREFIX)
        plan = ExportPlan(checkpoint.model_config(), origin, checkpoint.has_mtp, untouched, tower)
        with replacing(destination, manifest.iteration, _identity(checkpoint, origin, plan)) as folder:
            merged = Merged.of(tensors, checkpoint, plan.model)
            write_model(plan, merged, tensors.dtype_of, checkpoint.model_folder, folder, progress, workers)


def _identity(checkpoint: Checkpoint, origin: Origin, plan: ExportPlan) -> str:
    """Digests all that decides an export's bytes: our version, the checkpoint, the shards and the source's files."""
    lines = [__version__, sha256_of(checkpoint.folder / MANIFEST)]  # The manifest holds a random id.
    lines += map(repr, split_into_shards(plan.written))
    for folder in filter(None, (origin.folder, origin.adapter)):
        for path in sorted(folder.resolve().glob("*.safetensors*")):  # and their index
            with contextlib.suppress(FileNotFoundError):  # a broken link
                status = path.stat()
                lines.append(f"{path!a} {status.st_size} {status.st_mtime_ns}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
