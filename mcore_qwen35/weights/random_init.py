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
    """A source that draws each tensor. `shapes` has the global shape of every key that may be read."""

    def __init__(
        self, shapes: dict[str, tuple[int, ...]], seed: int, std: float, embedding_std: float, num_layers: int
    ) -> None:
        self.shapes = shapes
        self.seed = seed
        self.std = std
        self.embedding_std = embedding_std
        self.residual_std = std / math.sqrt(2 * num_layers)  # Megatron's, for what adds to the residual stream

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        if key.endswith(".base_kernel"):  # DFlash2's convolutions, [2, taps, hidden], begin as the identity.
            taps = box.offset[1] + torch.arange(box.shape[1])
            out.copy_((taps == 0)[:, None])
            return
        whole = Box.whole(self.shapes[key])
        slabs = [whole]
        if ".experts.experts." in key:  # Each expert is cut into blocks by itself.
            slabs = whole.along(0, box.offset[0], box.shape[0]).slabs()
        for slab in slabs:
            for block in slab.blocks(_BLOCK_ELEMENTS):
                part = block.intersection(box)
                if part:
                    digest = hashlib.sha256(f"{self.seed} {key} {block.offset}".encode()).digest()
                    out[part.inside(box)] = self._draw(key, block.shape, digest)[part.inside(block)]

    def _draw(self, key: str, shape: tuple[int, ...], digest: bytes) -> Tensor:
        # numpy's generator, since torch's takes only 32 bits of a seed, and two of a large model's blocks would match.
        generator = np.random.default_rng(list(digest))

        def uniform(low: float, high: float) -> Tensor:
            return torch.from_numpy(generator.uniform(low, high, shape))

        # The norms of the vision tower and of a standalone drafter scale by `weight`, as GDN's out_norm does.
        if not key.startswith((*TRUNK_PREFIXES, MTP_PREFIX)) and len(self.shapes[key]) == 1:
            return torch.zeros(shape) if key.endswith(".bias") else torch.ones(shape)
        if key.endswith("out_norm.weight"):
            return torch.ones(shape)
        if key.endswith(("norm.weight", "layer_norm_weight")):  # The other norms scale by 1 + weight.
            return torch.zeros(shape)
        # The Gated DeltaNet paper's: heads forget at rates that span three orders of magnitude.
        if key.endswith("A_log"):
            return uniform(1, 16).log()
        if key.endswith("dt_bias"):
            dt = uniform(math.log(1e-3), math.log(1e-1)).exp()
            return dt.expm1().log()  # the inverse of softplus
        if key.endswith(B):
            return torch.zeros(shape)
        if key.endswith(("kernel_projection.weight", "successor_codebook")):  # A new DFlash2 drafts as DFlash does.
            return torch.zeros(shape)
        if ".conv1d." in key or key.endswith(A):
            bound = shape[-1] ** -0.5
            return uniform(-bound, bound)
        normal = torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
        return normal.mul_(self._std_of(key))

    def _std_of(self, key: str) -> float:
        if key == EMBEDDING:
            return self.embedding_std
        if key.endswith(("linear_proj.weight", "out_proj.weight", "linear_fc2.weight")):
            return self.residual_std
        return self.std
