"""Random weights that depend on the seed alone, whatever the layout, parallel sizes, backend or device."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from mcore_qwen35.layout.placement import EMBEDDING
from mcore_qwen35.model.architecture.trainable import TRUNK_PREFIXES, A, B
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.table import MTP_PREFIX

# Each block of a global tensor has a generator of its own, so a rank draws little more than it holds.
# Changing this changes every run's initial weights.
_BLOCK_ELEMENTS = 2**20


class RandomWeights:
    def __init__(
        self, shapes: dict[str, tuple[int, ...]], seed: int, std: float, embedding_std: float, num_layers: int
    ) -> None:
        self.shapes, self.seed, self.std, self.embedding_std = shapes, seed, std, embedding_std
        self.residual_std = std / math.sqrt(2 * num_layers)  # Megatron's, for what adds to the residual stream

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        whole = Box.whole(self.shapes[key])
        slabs = (
            [whole.along(0, box.offset[0] + index, 1) for index in range(box.shape[0])]
            if ".experts.experts." in key
            else [whole]
        )
        for block in (block for slab in slabs for block in slab.blocks(_BLOCK_ELEMENTS)):
            if part := block.intersection(box):
                digest = hashlib.sha256(f"{self.seed} {key} {block.offset}".encode()).digest()
                out[part.inside(box)] = self._draw(key, block.shape, digest)[part.inside(block)]

    def _draw(self, key: str, shape: tuple[int, ...], digest: bytes) -> Tensor:
        # numpy's generator, since torch's takes only 32 bits of a seed, and two of a large model's blocks would match.
        generator = np.random.default_rng(list(digest))

        def uniform(low: float, high: float) -> Tensor:
            return torch.from_numpy(generator.uniform(low, high, shape))

        if not key.startswith((*TRUNK_PREFIXES, MTP_PREFIX)) and len(self.shapes[key]) == 1:
            return torch.zeros(shape) if key.endswith(".bias") else torch.ones(shape)  # their norms are plain ones
        if key.endswith("out_norm.weight"):
            return torch.ones(shape)
        if key.endswith(("norm.weight", "layer_norm_weight")):
            return torch.zeros(shape)
        # The Gated DeltaNet paper's: heads forget at rates that span three orders of magnitude.
        if key.endswith("A_log"):
            return uniform(1, 16).log()
        if key.endswith("dt_bias"):
            return uniform(math.log(1e-3), math.log(1e-1)).exp().expm1().log()
        if key.endswith(B):
            return torch.zeros(shape)
        if ".conv1d." in key or key.endswith(A):
            return uniform(-(shape[-1] ** -0.5), shape[-1] ** -0.5)
        residual = key.endswith(("linear_proj.weight", "out_proj.weight", "linear_fc2.weight"))
        std = self.embedding_std if key == EMBEDDING else self.residual_std if residual else self.std
        return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32)).mul_(std)
