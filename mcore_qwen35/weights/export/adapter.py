"""Writes LoRA's factors as a PEFT adapter."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture, text_config
from mcore_qwen35.model.architecture.rope import rope_of
from mcore_qwen35.model.architecture.trainable import A, B, LoraSection
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.tasks import write_entries
from mcore_qwen35.weights.export.unrounded import Unrounded
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import finite
from mcore_qwen35.weights.hf.origin import naming_of
from mcore_qwen35.weights.hf.table import MTP_PREFIX, Entry, hugging_face_shapes, weight_table
from mcore_qwen35.weights.hf.tensor_files import Planned, create_shard, write_box
from mcore_qwen35.weights.lora.table import Adapted, Merged, rows_of_projection
from mcore_qwen35.weights.sources.adapters import ADAPTER_CONFIG, ADAPTER_HEAD, ADAPTER_ROPE, ADAPTER_WEIGHTS
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, Origin
from mcore_qwen35.weights.sources.models import copy_adapters_files


def why_no_adapter(checkpoint: Checkpoint) -> str | None:
    """Returns the reason that a checkpoint can't be exported as a PEFT adapter, or None if it can."""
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
    """Writes the adapter. transformers' model has no MTP head for PEFT to adapt, so the whole head goes beside it.

    Args:
        checkpoint: What to export.
        destination: The export's folder.
        source: Where the run's first source is, if it has moved.
        if_taken: What becomes of another run's export at `destination`, or a later iteration's.
        accept_rounding: Write the head's frozen tensors as the run held them, though the source's are more precise.
    """
    reason = why_no_adapter(checkpoint)
    if reason:
        raise UserError(f"{checkpoint.folder} can't be a PEFT adapter: {reason}. Export it without --adapter.")
    origin = checkpoint.manifest.origin
    config = checkpoint.model_config()
    model = read_architecture(config, str(checkpoint.folder))
    dtype = getattr(torch, checkpoint.manifest.config["model"]["dtype"])
    check_destination(destination, (checkpoint.folder, origin.folder, origin.adapter))
    with (
        contextlib.closing(CheckpointTensors(checkpoint.folder, origin.moved_to(source))) as tensors,
        replacing(destination, Provenance.of(checkpoint), if_taken) as folder,
    ):
        write_adapter(Merged.of(tensors, checkpoint, model), checkpoint.lora, dtype, origin.name, config, folder)
        copy_adapters_files(checkpoint.model_folder, folder)
        if checkpoint.has_mtp:  # Even a frozen head may have been trained by the run that this one branched from.
            exact = Unrounded.of(tensors, checkpoint, head_entries(model, origin), accept_rounding)
            write_head(head_entries(model, origin), Merged.of(exact, checkpoint, model), exact.dtype_of, folder)


def _trunk_layers(weights: Merged) -> list[Adapted]:
    by_name = {layer.layer: layer for key, layer in weights.adapted.items() if not key.startswith(MTP_PREFIX)}
    return list(by_name.values())


def peft_factors(weights: Merged) -> Iterator[tuple[str, Tensor]]:
    """Yields the trunk's A and B matrices in fp32, with PEFT's names and shapes. It holds one layer's at a time."""
    for layer in _trunk_layers(weights):
        yield from _peft_factors(layer, weights)


def write_adapter(
    weights: Merged, lora: LoraSection, dtype: torch.dtype, base_name: str | None, config: dict[str, Any], folder: Path
) -> None:
    """Writes PEFT's two files, and the rotary settings if the model has YaRN.

    Args:
        weights: The model's tensors, with its adapted layers.
        lora: The adapters' settings.
        dtype: What the factors are written in.
        base_name: The model that PEFT is to load under the adapter.
        config: That model's config.json, with the rotary settings that the adapter was trained with.
        folder: What `replacing` gave.
    """
    # Two passes, for the shapes and then the values, keep only one layer's factors in memory.
    planned = {name: Planned(dtype, tuple(factor.shape)) for name, factor in peft_factors(weights)}
    targets = create_shard(folder / ADAPTER_WEIGHTS, planned)
    for name, factor in peft_factors(weights):
        write_box(targets[name], Box.whole(factor.shape), finite(factor, name, "the adapter"))
    peft_config = _peft_config(lora, base_name, _trunk_layers(weights))
    (folder / ADAPTER_CONFIG).write_text(json.dumps(peft_config, indent=2) + "\n")
    if read_architecture(config, "the model's config").yarn:
        (folder / ADAPTER_ROPE).write_text(json.dumps(rope_of(text_config(config)), indent=2))
        note(f"The adapter was trained with YaRN. Give its base the rotary settings in {ADAPTER_ROPE} to serve it.")


def head_entries(model: Architecture, origin: Origin) -> list[Entry]:
    """Returns the MTP head's rows of the table."""
    table = weight_table(model, naming_of(origin), mtp=True)
    return [entry for key, entry in table.items() if key.startswith(MTP_PREFIX)]


def write_head(head: list[Entry], weights: Source, dtype_of: Callable[[str], torch.dtype], folder: Path) -> None:
    """Writes the whole MTP head beside an adapter."""
    planned = {}
    for entry in head:
        for name, shape in hugging_face_shapes({entry.key: entry}).items():
            planned[name] = Planned(dtype_of(entry.key), shape)
    targets = create_shard(folder / ADAPTER_HEAD, planned)
    write_entries(head, weights, dtype_of, targets)


def _peft_factors(layer: Adapted, merged: Merged) -> Iterator[tuple[str, Tensor]]:
    """Yields the A and B of each of the layer's projections, with PEFT's names and shapes."""
    stored = {key: merged.read(key, Box.whole(shape)) for key, shape in layer.shapes.items()}
    for index, projection in enumerate(layer.projections):
        a = stored[layer.layer + A].narrow(-2, index * layer.rank, layer.rank)
        rows_by_start = {}  # by their first row in the Hugging Face tensor
        for entry in layer.entries:
            for run, rows in rows_of_projection(entry, stored[entry.key + B], projection):
                rows_by_start[run.start] = rows
        b = torch.cat([rows_by_start[start] for start in sorted(rows_by_start)], dim=-2)
        module, _, parameter = projection.rpartition(".")
        if layer.is_experts:
            # PEFT wraps the experts once for each parameter, gate_up_proj innermost, and flattens the expert axis.
            if parameter == "gate_up_proj":
                module += ".base_layer"
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
        yield f"base_model.model.{module}.lora_A.weight", a
        yield f"base_model.model.{module}.lora_B.weight", b


def _peft_config(lora: LoraSection, base_name: str | None, layers: list[Adapted]) -> dict[str, object]:
    """Targets are whole names, so that PEFT fails on a model class with other names, rather than skip them."""
    names = [name for layer in layers for name in layer.projections]
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    expert_parameters = [name for name in names if not name.endswith(".weight")]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        # PEFT refuses dropout on the experts' parameters.
        "lora_dropout": 0.0 if expert_parameters else lora.dropout,
        "bias": "none",
        "inference_mode": True,
        "target_modules": modules,
        "target_parameters": expert_parameters or None,
    }
