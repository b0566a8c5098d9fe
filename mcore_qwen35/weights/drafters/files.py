"""Reads and writes a standalone drafter's own folder."""

import contextlib
import json
from pathlib import Path

import torch

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.drafters.dflash2.config import CODEBOOKS
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.drafters.finding import drafter_folder
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.tasks import write_entries
from mcore_qwen35.weights.hf.folder import Renamed, require_tensors
from mcore_qwen35.weights.hf.quantised import open_weights
from mcore_qwen35.weights.hf.table import whole_entries
from mcore_qwen35.weights.hf.tensor_files import Planned, create_shard, list_tensors
from mcore_qwen35.weights.sources.checkpoints import Checkpoint

# Config keys of a drafter that the run began from. They describe its code and files, which the export doesn't have.
_LEFT_OUT = ("auto_map", "quantization_config", "torch_dtype")


def stored_drafter(drafter: StandaloneDrafter) -> Renamed:
    """Opens the weights in the folder or Hub id that its settings name."""
    key = drafter.path_key
    folder = drafter_folder(drafter.settings.path, key, weights=True)
    if not any(folder.glob("*.safetensors")):
        raise UserError(f"{key}: {folder} holds no model.safetensors. No other kind of file is read as weights.")
    found = open_weights(list_tensors(folder), drafter.config.get("quantization_config") or {})
    for name in CODEBOOKS:
        # The dflash package saves a drafter that it made itself with this suffix.
        if name not in found and f"{name}.weight" in found:
            found[name] = found.pop(f"{name}.weight")
    require_tensors(folder, found, drafter.shapes)
    return Renamed({f"{drafter.name}.{tensor}": weight for tensor, weight in found.items()}, folder)


def export_drafter(checkpoint: Checkpoint, name: str, destination: Path, if_taken: IfTaken = "refuse") -> None:
    """Writes a checkpoint's standalone drafter as a folder of its own.

    Args:
        checkpoint: What to export from.
        name: The drafter's name, such as "dflash".
        destination: The export's folder.
        if_taken: What becomes of another run's export at `destination`, or a later iteration's.
    """
    manifest = checkpoint.manifest
    prefix = f"{name}."
    started_from = manifest.config[name]["path"]
    drafter_source = Path(started_from).expanduser() if started_from else None
    dtype = manifest.config["model"]["dtype"]
    check_destination(destination, (checkpoint.folder, manifest.origin.folder, drafter_source))
    with (
        contextlib.closing(CheckpointTensors(checkpoint.folder)) as tensors,
        replacing(destination, Provenance.of(checkpoint), if_taken) as folder,
    ):
        shapes = tensors.shapes_under(prefix)
        planned = {tensor: Planned(getattr(torch, dtype), shape) for tensor, shape in shapes.items()}
        targets = create_shard(folder / "model.safetensors", planned)
        entries = whole_entries(shapes, key_prefix=prefix, name_prefix="")
        write_entries(entries.values(), tensors, tensors.dtype_of, targets)
        saved_config = checkpoint.drafter_config(name) or {}
        config = {key: value for key, value in saved_config.items() if key not in _LEFT_OUT}
        config["dtype"] = dtype
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
