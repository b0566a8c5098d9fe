"""A LoRA checkpoint as a PEFT adapter."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture, text_config
from mcore_qwen35.model.architecture.rope import rope_of
from mcore_qwen35.model.architecture.trainable import A, B
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.tasks import write_entries
from mcore_qwen35.weights.export.unrounded import Unrounded
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.folder import finite
from mcore_qwen35.weights.hf.origin import naming_of
from mcore_qwen35.weights.hf.table import MTP_PREFIX, hugging_face_shapes, weight_table
from mcore_qwen35.weights.hf.tensor_files import Planned, create_shard, write_box
from mcore_qwen35.weights.lora.table import Adapted, Merged
from mcore_qwen35.weights.sources.adapters import ADAPTER_CONFIG, ADAPTER_HEAD, ADAPTER_ROPE, ADAPTER_WEIGHTS
from mcore_qwen35.weights.sources.checkpoints import Checkpoint
from mcore_qwen35.weights.sources.models import copy_adapters_files


def why_no_adapter(checkpoint: Checkpoint) -> str | None:
    if checkpoint.trainable.language_model != "lora":
        return "its language model was not trained with LoRA"
    if not checkpoint.manifest.trunk_is_the_origins:
        return (
            "the weights under its adapters (routers, say) are not those of a Hugging Face model that PEFT could load"
        )
    return None


def export_adapter(
    checkpoint: Checkpoint,
    destination: Path,
    source: Path | None = None,
    if_taken: IfTaken = "refuse",
    accept_rounding: bool = False,
) -> None:
    """transformers' model has no MTP head for PEFT to adapt, so the head goes beside the adapter, whole."""
    if reason := why_no_adapter(checkpoint):
        raise UserError(f"{checkpoint.folder} can't be a PEFT adapter: {reason}. Export it without --adapter.")
    manifest, model = checkpoint.manifest, read_architecture(checkpoint.model_config(), str(checkpoint.folder))
    check_destination(destination, (checkpoint.folder, manifest.origin.folder, manifest.origin.adapter))
    dtype = getattr(torch, manifest.config["model"]["dtype"])
    with (
        contextlib.closing(CheckpointTensors(checkpoint.folder, manifest.origin.moved_to(source))) as tensors,
        replacing(destination, Provenance.of(checkpoint), if_taken) as folder,
    ):
        merged = Merged.of(tensors, checkpoint, model)
        layers = list(
            {layer.layer: layer for key, layer in merged.adapted.items() if not key.startswith(MTP_PREFIX)}.values()
        )
        # Twice over the layers, for the shapes and then the values, so that only one layer's are ever held.
        planned = {
            name: Planned(dtype, tuple(factor.shape)) for layer in layers for name, factor in _factors(layer, merged)
        }
        targets = create_shard(folder / ADAPTER_WEIGHTS, planned)
        for name, factor in (named for layer in layers for named in _factors(layer, merged)):
            write_box(targets[name], Box.whole(factor.shape), finite(factor, name, checkpoint.folder))
        (folder / ADAPTER_CONFIG).write_text(json.dumps(_peft_config(checkpoint, layers), indent=2) + "\n")
        copy_adapters_files(checkpoint.model_folder, folder)
        if model.yarn:
            (folder / ADAPTER_ROPE).write_text(json.dumps(rope_of(text_config(checkpoint.model_config())), indent=2))
            note(f"The adapter was trained with YaRN. Give its base the rotary settings in {ADAPTER_ROPE} to serve it.")
        if checkpoint.has_mtp:  # even a frozen one may have been trained by the run that this one branched from
            table = weight_table(model, naming_of(manifest.origin), mtp=True)
            head = {key: entry for key, entry in table.items() if key.startswith(MTP_PREFIX)}
            exact = Unrounded.of(tensors, checkpoint, head.values(), accept_rounding)
            shapes = {
                name: Planned(exact.dtype_of(key), shape)
                for key, entry in head.items()
                for name, shape in hugging_face_shapes({key: entry}).items()
            }
            targets = create_shard(folder / ADAPTER_HEAD, shapes)
            write_entries(head.values(), Merged.of(exact, checkpoint, model), exact.dtype_of, targets)


def _factors(layer: Adapted, merged: Merged) -> Iterator[tuple[str, Tensor]]:
    stored = {key: merged.read(key, Box.whole(shape)) for key, shape in layer.shapes.items()}
    for index, projection in enumerate(layer.projections):
        a = stored[layer.layer + A].narrow(-2, index * layer.rank, layer.rank)
        runs = [
            (run.start, rows)
            for entry in layer.entries
            for run, rows in zip(
                entry.runs, stored[entry.key + B].split([run.length for run in entry.runs], dim=-2), strict=True
            )
            if run.name == projection
        ]
        b = torch.cat([rows for _, rows in sorted(runs, key=lambda run: run[0])], dim=-2)
        module, _, leaf = projection.rpartition(".")
        if layer.entries[0].experts:
            # PEFT wraps the experts once for each parameter, gate_up_proj innermost, and flattens the expert axis.
            module += ".base_layer" * (leaf == "gate_up_proj")
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        yield f"base_model.model.{module}.lora_A.weight", a
        yield f"base_model.model.{module}.lora_B.weight", b


def _peft_config(checkpoint: Checkpoint, layers: list[Adapted]) -> dict[str, object]:
    """Targets are whole names, so that PEFT fails on a model class that spells them otherwise, and drops nothing."""
    names = [name for layer in layers for name in layer.projections]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.manifest.origin.name,
        "r": checkpoint.lora.rank,
        "lora_alpha": checkpoint.lora.alpha,
        # PEFT refuses dropout on the experts' parameters.
        "lora_dropout": checkpoint.lora.dropout * all(name.endswith(".weight") for name in names),
        "bias": "none",
        "inference_mode": True,
        "target_modules": [name.removesuffix(".weight") for name in names if name.endswith(".weight")],
        "target_parameters": [name for name in names if not name.endswith(".weight")] or None,
    }
