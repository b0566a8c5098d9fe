"""Gives frozen tensors back the precision that they lost when a bf16 run loaded them from an fp32 or fp16 source."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.trainable import TRUNK_PREFIXES
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.checkpoint.referred import OriginTensors
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.table import MTP_PREFIX, Entry, hugging_face_shapes
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, Origin

_ADVICE = "Name that model with --source, or accept the rounded weights with --rounded."


class Unrounded:
    """Weights in which each frozen element is the source's own, wherever that rounds to what the run held."""

    def __init__(
        self,
        held: Source,
        dtype_of: Callable[[str], torch.dtype],
        origin: Origin,
        config: dict[str, Any],
        frozen: Mapping[str, Entry],
        required: Collection[str] = (),
    ) -> None:
        """
        Args:
            held: The weights as the run held them.
            dtype_of: Gives the dtype that `held` has a key in.
            origin: The run's first source.
            config: The model's config.json.
            frozen: The tensors that the run didn't train, by key.
            required: The keys that are known to be the source's. If it lacks one that was rounded, that is an error.
        """
        self._held = held
        self._held_dtype_of = dtype_of
        self._folder = origin.folder
        self._keys: set[str] = set()  # those that are read from the source
        rounded = set()
        for key, entry in frozen.items():
            if dtype_of(key) == torch.bfloat16 and not _is_bf16_in(origin, entry):
                rounded.add(key)
        self._required = rounded.intersection(required)
        if not rounded or not origin.folder:
            return
        try:
            self._source = OriginTensors(origin, config, head="mtp" in origin.fingerprints)
        except UserError:
            if self._required:
                raise self._lost(min(self._required)) from None
            return
        self._keys = {key for key in rounded if self._source.has(key)}

    @classmethod
    def of(
        cls, tensors: CheckpointTensors, checkpoint: Checkpoint, entries: Collection[Entry], accept_rounding: bool
    ) -> "Unrounded":
        """Returns a checkpoint's weights. `entries` are those that will be read."""
        manifest = checkpoint.manifest
        trainable = checkpoint.trainable
        has_trained = manifest.iteration > 0
        frozen = {entry.key: entry for entry in entries if not has_trained or trainable.mode_of(entry.key) != "full"}
        required = [key for key in frozen if _is_unchanged_from_source(checkpoint, key)]
        config = checkpoint.model_config()
        if accept_rounding:
            frozen = {}
        return cls(tensors, tensors.dtype_of, tensors.origin, config, frozen, required)

    def dtype_of(self, key: str) -> torch.dtype:
        return torch.float32 if key in self._keys else self._held_dtype_of(key)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self._keys:
            self._held.read_into(key, box, out)
            return
        held = torch.empty(box.shape, dtype=torch.bfloat16)
        self._held.read_into(key, box, held)
        exact = torch.empty(box.shape, dtype=torch.float32)
        self._source.read_into(key, box, exact)
        is_unchanged = exact.bfloat16() == held
        if key in self._required and not is_unchanged.all():
            raise self._lost(key)
        out.copy_(exact.where(is_unchanged, held))

    def _lost(self, key: str) -> UserError:
        return UserError(
            f"The run held its frozen tensors rounded to bfloat16, so the export takes them from {self._folder}, "
            f"which no longer holds the run's {key}. {_ADVICE}"
        )


def _is_bf16_in(origin: Origin, entry: Entry) -> bool:
    names = hugging_face_shapes({entry.key: entry})
    return all(origin.other_dtypes.get(name, origin.dtype) == "bfloat16" for name in names)


def _is_unchanged_from_source(checkpoint: Checkpoint, frozen_key: str) -> bool:
    """Returns True only where the manifest proves it."""
    manifest = checkpoint.manifest
    if manifest.origin.adapter:  # Merging it again may round differently.
        return False
    if frozen_key.startswith(TRUNK_PREFIXES) and manifest.trunk_is_the_origins:
        return True
    is_random = frozen_key.startswith(MTP_PREFIX) and manifest.config["model"].get("init_mtp") == "random"
    return manifest.parent_id is None and not is_random
