"""Exports a checkpoint as a Hugging Face folder."""

import contextlib
import hashlib
from pathlib import Path

from mcore_qwen35 import __version__
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors, sha256_of
from mcore_qwen35.weights.checkpoint.trunk import require_trunk_in_origin
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.model import ExportPlan, Progress, write_model
from mcore_qwen35.weights.export.tasks import default_workers
from mcore_qwen35.weights.export.unrounded import Unrounded
from mcore_qwen35.weights.hf.tensor_files import split_into_shards
from mcore_qwen35.weights.lora.table import Merged
from mcore_qwen35.weights.sources.checkpoints import MANIFEST, Checkpoint, Origin


def export(
    checkpoint: Checkpoint,
    destination: Path,
    progress: Progress,
    source: Path | None = None,
    workers: int | None = None,
    if_taken: IfTaken = "refuse",
    accept_rounding: bool = False,
) -> None:
    """Writes the model. An interrupted export of the same checkpoint is resumed.

    Args:
        checkpoint: What to export.
        destination: The export's folder.
        progress: Makes the progress bar.
        source: Where the run's first source is, if it has moved. For a run on stored hidden states, it may be the
            checkpoint that has the decoder layers.
        workers: The most processes that write.
        if_taken: What becomes of another run's export at `destination`, or a later iteration's.
        accept_rounding: Write frozen tensors as the run held them, though the source has them in a more precise dtype.
    """
    manifest = checkpoint.manifest
    trunk = manifest.trunk
    parent = source if trunk and trunk.checkpoint and source and (source / MANIFEST).exists() else None
    origin = manifest.origin.moved_to(None if parent else source)
    if trunk and not trunk.checkpoint:
        require_trunk_in_origin(trunk, origin)
    check_destination(destination, (checkpoint.folder, origin.folder, origin.adapter))
    with contextlib.closing(CheckpointTensors(checkpoint.folder, origin, parent)) as tensors:
        # A run of no steps was asked to convert, so it gets plain weights.
        has_trained = manifest.optimizer_steps > 0 or manifest.iteration > 0
        trunk_is_unchanged = checkpoint.trunk_unchanged_from_source and has_trained
        tower = tensors.shapes_under(VISION_PREFIX)
        plan = ExportPlan(
            checkpoint.model_config(), origin, checkpoint.has_mtp, trunk_is_unchanged, tower, links_trunk=bool(trunk)
        )
        exact = Unrounded.of(tensors, checkpoint, plan.trained.values(), accept_rounding)
        merged = Merged.of(exact, checkpoint, plan.model)
        identity = _identity(checkpoint, origin, plan, accept_rounding)
        with replacing(destination, Provenance.of(checkpoint), if_taken, identity) as folder:
            workers = workers or default_workers()
            write_model(plan, merged, exact.dtype_of, checkpoint.model_folder, folder, progress, workers)


def _identity(checkpoint: Checkpoint, origin: Origin, plan: ExportPlan, accept_rounding: bool) -> str:
    """Digests all that decides an export's bytes: our version, the checkpoint, the shards and the source's files."""
    manifest_digest = sha256_of(checkpoint.folder / MANIFEST)  # The manifest holds a random id.
    lines = [__version__, manifest_digest, str(accept_rounding)]
    lines += [repr(shard) for shard in split_into_shards(plan.written)]
    for folder in (origin.folder, origin.adapter):
        if not folder:
            continue
        for path in sorted(folder.resolve().glob("*.safetensors*")):  # and their index
            with contextlib.suppress(FileNotFoundError):  # a broken link
                status = path.stat()
                lines.append(f"{path!a} {status.st_size} {status.st_mtime_ns}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
