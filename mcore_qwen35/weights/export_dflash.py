"""A checkpoint's DFlash drafter, in the published format."""

import contextlib
import json
from pathlib import Path

import torch

from mcore_qwen35.config.checkpoint_folder import Checkpoint
from mcore_qwen35.config.trainable import DFLASH_PREFIX
from mcore_qwen35.weights.checkpoint_files import CheckpointTensors
from mcore_qwen35.weights.export import write_entries
from mcore_qwen35.weights.export_folder import check_destination, replacing
from mcore_qwen35.weights.tensor_writer import Planned, create_shard
from mcore_qwen35.weights.whole_tensors import whole_entries

# Of a drafter that the run began from: they speak of its code and its files, which the export doesn't have.
_LEFT_OUT = ("auto_map", "quantization_config", "torch_dtype")


def export_dflash(checkpoint: Checkpoint, destination: Path) -> None:
    manifest = checkpoint.manifest
    assert manifest.dflash
    start, dtype = manifest.config["dflash"]["path"], manifest.config["model"]["dtype"]
    check_destination(destination, (checkpoint.folder, manifest.origin.folder, start and Path(start).expanduser()))
    with (
        contextlib.closing(CheckpointTensors(checkpoint.folder)) as tensors,
        replacing(destination, manifest.iteration) as folder,
    ):
        shapes = tensors.shapes_under(DFLASH_PREFIX)
        planned = {name: Planned(getattr(torch, dtype), shape) for name, shape in shapes.items()}
        targets = create_shard(folder / "model.safetensors", planned)
        sum(write_entries(whole_entries(shapes, DFLASH_PREFIX, "").values(), tensors, tensors.dtype_of, targets))
        config = {key: value for key, value in manifest.dflash.items() if key not in _LEFT_OUT} | {"dtype": dtype}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
