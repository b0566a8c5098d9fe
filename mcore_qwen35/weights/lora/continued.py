"""A PEFT adapter's factors as the first values of ours, so that it goes on training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.trainable import A, B
from mcore_qwen35.weights.hf.adapter import Adapter, plain_name
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import finite
from mcore_qwen35.weights.lora.table import Adapted


class ContinuedAdapters:
    """A projection or a rank that the adapter lacks starts as a new one does, and so adds nothing at first."""

    def __init__(self, adapter: Adapter, adapted: Mapping[str, Adapted], scale: float, new: Source) -> None:
        self._adapter, self._scale, self._new = adapter, scale, new
        self._layers = {key: layer for layer in adapted.values() for key in layer.shapes}
        self._last: tuple[str, Tensor] | None = None
        self.names = {
            name
            for layer in adapted.values()
            for name in map(plain_name, layer.projections)
            if (update := adapter.updates.get(name)) and update.a.shape[0] // update.experts <= layer.rank
        }

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if not self._last or self._last[0] != key:
            self._last = key, self._whole(key)
        out.copy_(self._last[1][box.inside(Box.whole(self._last[1].shape))])

    def _whole(self, key: str) -> Tensor:
        layer = self._layers[key]
        whole = torch.empty(layer.shapes[key])
        self._new.read_into(key, Box.whole(layer.shapes[key]), whole)
        by_expert = whole.view(-1, *whole.shape[-2:])
        for index, projection in enumerate(layer.projections):
            if plain_name(projection) not in self.names:
                continue
            update = self._adapter.updates[plain_name(projection)]
            a, b = (finite(factor, projection, self._adapter.folder) for factor in self._adapter.factors_of(update))
            if key.endswith(A):
                by_expert[:, index * layer.rank :][:, : a.shape[1]] = a
            for entry in (entry for entry in layer.entries if key == entry.key + B):
                for run, rows in zip(entry.runs, by_expert.split([run.length for run in entry.runs], 1), strict=True):
                    if run.name == projection:
                        rows[..., : b.shape[2]] = b[:, run.start :][:, : run.length] * (update.scale / self._scale)
        return whole
