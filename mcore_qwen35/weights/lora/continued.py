"""Initialises our LoRA adapters from a PEFT adapter, so that it goes on training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.trainable import A, B
from mcore_qwen35.weights.hf.adapter import Adapter, plain_name
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import finite
from mcore_qwen35.weights.lora.table import Adapted, rows_of_projection


class ContinuedAdapters:
    """A source of our adapters' A and B.

    A projection or a rank that the PEFT adapter lacks starts as a new one does, and so adds nothing at first.
    """

    def __init__(self, adapter: Adapter, adapted: Mapping[str, Adapted], scale: float, new: Source) -> None:
        """
        Args:
            adapter: The PEFT adapter.
            adapted: The layers that have adapters in this run.
            scale: What this run multiplies B @ A by.
            new: Gives the values of a new adapter.
        """
        self._adapter = adapter
        self._scale = scale
        self._new = new
        self._layers = {key: layer for layer in adapted.values() for key in layer.shapes}
        self._cached: dict[str, Tensor] = {}  # the factor that was read last, by its key
        self.names: set[str] = set()  # of the PEFT adapter's updates that go on training
        for layer in adapted.values():
            for projection in layer.projections:
                name = plain_name(projection)
                update = adapter.updates.get(name)
                if update and update.rank <= layer.rank:
                    self.names.add(name)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key not in self._cached:
            self._cached = {key: self._whole_factor(key)}
        factor = self._cached[key]
        out.copy_(factor[box.inside(Box.whole(factor.shape))])

    def _whole_factor(self, key: str) -> Tensor:
        layer = self._layers[key]
        factor = torch.empty(layer.shapes[key])
        self._new.read_into(key, Box.whole(layer.shapes[key]), factor)
        by_expert = factor.view(-1, *factor.shape[-2:])  # A dense layer counts as one expert.
        for index, projection in enumerate(layer.projections):
            name = plain_name(projection)
            if name not in self.names:
                continue
            update = self._adapter.updates[name]
            a, b = self._adapter.factors_of(update)
            finite(a, projection, self._adapter.folder)
            finite(b, projection, self._adapter.folder)
            if key.endswith(A):
                first_row = index * layer.rank
                by_expert[:, first_row : first_row + update.rank] = a
                continue
            entry = next(entry for entry in layer.entries if key == entry.key + B)
            rescale = update.scale / self._scale
            for run, rows in rows_of_projection(entry, by_expert, projection):
                rows[..., : update.rank] = b[:, run.start : run.start + run.length] * rescale
        return factor
