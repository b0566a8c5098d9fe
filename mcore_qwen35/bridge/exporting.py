"""Gives out the weights of a running model under Hugging Face's names: as tensors, a folder or a PEFT adapter."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.bridge.initial import InitialWeights
from mcore_qwen35.console import progress_bar
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import OUTPUT, VALUE_HEAD
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX
from mcore_qwen35.model.vision.tower import tower_shapes
from mcore_qwen35.weights.export.adapter import head_entries, peft_factors, write_adapter, write_head
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.model import ExportPlan, trained_entries, write_model
from mcore_qwen35.weights.export.unrounded import Unrounded
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.origin import part_of
from mcore_qwen35.weights.hf.table import Entry, Shapes, hugging_face_shapes
from mcore_qwen35.weights.live import LiveWeights
from mcore_qwen35.weights.lora.table import Adapted, Merged
from mcore_qwen35.weights.sources.checkpoints import Origin
from mcore_qwen35.weights.sources.models import copy_adapters_files
from mcore_qwen35.weights.value_head import SCORE, write_value_head


@dataclass(frozen=True)
class Destination:
    folder: Path
    provenance: Provenance
    if_taken: IfTaken


@dataclass(frozen=True)
class Exporter:
    """Every rank calls each method, and runs each iterator to its end: a read of `live` is a collective."""

    description: ModelDescription
    adapted: dict[str, Adapted]
    live: LiveWeights
    device: torch.device

    def tensors(self, origin: Origin) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor that the model holds, with its adapters merged in."""
        table = self._held_entries(origin)
        merged = self._merged(self.live)
        parts = defaultdict(list)  # for each Hugging Face tensor: a key of ours, a box of that, and where the box goes
        for entry in table.values():
            for box, name, theirs in entry.links(Box.whole(entry.shape)):
                parts[name].append((entry.key, box, theirs))
        for name, shape in hugging_face_shapes(table).items():
            first_key, _, _ = parts[name][0]
            tensor = torch.empty(shape, dtype=self.live.dtypes[first_key], device=self.device)
            for key, box, theirs in parts[name]:
                merged.read_into(key, box, tensor[theirs.inside(Box.whole(shape))].view(box.shape))
            yield name, tensor
        if self.description.placement.value_head:
            shape = (1, self.description.architecture.hidden_size)
            score = torch.empty(shape, dtype=self.live.dtypes[VALUE_HEAD], device=self.device)
            self.live.read_into(VALUE_HEAD, Box.whole(shape), score)
            yield SCORE, score

    def source_tensors(self, origin: Origin, parts: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the source's tensors of those `parts` that the model doesn't hold. Each rank reads them itself."""
        plan = self._plan(origin, self._tower_shapes)
        for name, weight in plan.carried.items():
            if part_of(name) in parts:
                yield name, weight.read(Box.whole(weight.shape)).to(self.device, plan.written[name].dtype)

    def adapter_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the trunk's factors under PEFT's names."""
        for name, factor in peft_factors(self._merged(self.live)):
            yield name, factor.to(self.device, dtype)

    def save_model(self, first: InitialWeights, destination: Destination) -> None:
        """Writes a Hugging Face folder. What the model doesn't hold comes from `first`, the weights it began with."""
        description = self.description
        source = description.source

        def write(weights: Source) -> None:
            exact = self._unrounded(weights, first.origin)
            dtypes = {key: exact.dtype_of(key) for key in self.live.dtypes}
            not_held: dict[str, Source] = {}  # by the prefix of their keys
            tower = self._tower_shapes
            if first.checkpoint and not tower:  # A tower that the checkpoint trained goes with the model.
                tower = first.checkpoint.shapes_under(VISION_PREFIX)
                dtypes |= {VISION_PREFIX + name: first.checkpoint.dtype_of(VISION_PREFIX + name) for name in tower}
                not_held[VISION_PREFIX] = first.checkpoint
            if description.placement.value_head:
                dtypes[OUTPUT] = torch.float32
                not_held[OUTPUT.removesuffix("weight")] = first
            merged = self._merged(exact)
            whole = replace(first, trunk=merged, head=merged, others=not_held)
            plan = self._plan(first.origin, tower)
            self._check_destination(first.origin, destination)
            with replacing(destination.folder, destination.provenance, destination.if_taken) as folder:
                write_model(plan, whole, dtypes.__getitem__, source.folder, folder, progress_bar)
                if source.adapter:
                    copy_adapters_files(source.adapter, folder)
                if description.placement.value_head:
                    write_value_head(weights, description.architecture.hidden_size, dtypes[VALUE_HEAD], folder)

        self.live.on_first_rank(write)

    def save_adapter(self, first: InitialWeights, dtype: torch.dtype, destination: Destination) -> None:
        """Writes a PEFT adapter, with the whole MTP head and any value head beside it."""
        description = self.description
        source = description.source
        if not first.trunk_is_the_origins:
            raise UserError(
                "The weights under these adapters are not those of a Hugging Face model that PEFT could load. "
                "Use save_weights, which merges them."
            )

        def write(weights: Source) -> None:
            self._check_destination(first.origin, destination)
            with replacing(destination.folder, destination.provenance, destination.if_taken) as folder:
                write_adapter(self._merged(weights), description.lora, dtype, first.origin.name, source.config, folder)
                if source.tokenizer_folder:
                    copy_adapters_files(source.tokenizer_folder, folder)
                if description.placement.has_mtp:
                    exact = self._unrounded(weights, first.origin)
                    head = head_entries(description.architecture, first.origin)
                    write_head(head, self._merged(exact), exact.dtype_of, folder)
                if description.placement.value_head:
                    hidden_size = description.architecture.hidden_size
                    write_value_head(weights, hidden_size, self.live.dtypes[VALUE_HEAD], folder)

        self.live.on_first_rank(write)

    @property
    def _tower_shapes(self) -> Shapes:
        vision = self.description.vision
        return tower_shapes(vision.config) if vision else {}

    def _held_entries(self, origin: Origin) -> dict[str, Entry]:
        placement = self.description.placement
        entries = trained_entries(self.description.architecture, origin, placement.has_mtp, self._tower_shapes)
        if placement.value_head:
            entries.pop(OUTPUT, None)
        return entries

    def _plan(self, origin: Origin, tower: Shapes) -> ExportPlan:
        return ExportPlan(self.description.source.config, origin, self.description.placement.has_mtp, False, tower)

    def _merged(self, weights: Source) -> Merged:
        return Merged(weights, self.adapted, self.description.lora.scale)

    def _unrounded(self, weights: Source, origin: Origin) -> Unrounded:
        frozen = {key: entry for key, entry in self._held_entries(origin).items() if key in self.live.frozen}
        return Unrounded(weights, self.live.dtypes.__getitem__, origin, self.description.source.config, frozen)

    def _check_destination(self, origin: Origin, destination: Destination) -> None:
        source = self.description.source
        own_folder = source.folder if source.has_weights else None
        check_destination(destination.folder, (own_folder, origin.folder, source.adapter))
