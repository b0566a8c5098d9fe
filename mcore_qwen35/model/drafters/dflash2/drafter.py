"""DFlash2 as a drafter. It has DFlash's name, and so its section, its metrics and its export's folder."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mcore_qwen35.model.drafters.dflash.drafter import DFlashDrafter
from mcore_qwen35.model.drafters.dflash2.config import CODEBOOKS, DFlash2Config
from mcore_qwen35.model.drafters.protocol import DraftWork, Proposer

if TYPE_CHECKING:
    import torch
    from torch import nn

    from mcore_qwen35.model.drafters.dflash2.selector import Selector
    from mcore_qwen35.model.microbatch import DraftStep, HostBatch
    from mcore_qwen35.pipeline.chunk import ModelChunk


class DFlash2Drafter(DFlashDrafter):
    """DFlash2, checked against the model that it is to draft for. Its arguments are `DFlashDrafter`'s."""

    title = "DFlash2"
    config_type = DFlash2Config
    has_selector = True
    sizes: DFlash2Config

    def __str__(self) -> str:
        sizes = self.sizes
        return (
            f"{super().__str__()}, conv_kernel_size {sizes.conv_kernel_size}, conv_group_size {sizes.conv_group_size}, "
            f"selector_rank {sizes.selector_rank}, selector_top_k {sizes.selector_top_k}"
        )

    def build(self, chunk: ModelChunk) -> nn.Module:
        from mcore_qwen35.model.drafters.dflash2.module import DFlash2

        return DFlash2(self.sizes, chunk.config)

    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Any]:
        steps, blocks = super().prepare(batch)
        tokens = batch.tokens.flatten()
        with_predecessors = []
        for slot, step in enumerate(steps, start=1):
            anchors = step.origins - batch.first_place
            with_predecessors.append(replace(step, predecessors=batch.to_device(tokens[anchors + slot - 1])))
        return tuple(with_predecessors), blocks

    def selector(self, chunk: ModelChunk) -> Selector:
        from mcore_qwen35.model.drafters.dflash2.selector import Selector

        weights = chunk.dflash.get_submodule("candidate_selector")()
        loss_alpha = self.settings.selector_loss_alpha
        return Selector(weights, chunk.output_layer, self.sizes.selector_top_k, 1 if loss_alpha is None else loss_alpha)

    def proposer(self, chunk: ModelChunk, slots: int, device: torch.device) -> Proposer:
        from mcore_qwen35.model.drafters.dflash2.decoding import DFlash2Proposer

        return DFlash2Proposer(chunk, slots, device, self.selector(chunk))

    def work(self, sequences: float, tokens: float, supervised: float) -> DraftWork:
        sizes = self.sizes
        work = super().work(sequences, tokens, supervised)
        rows = work.projected_rows
        # The codebooks are looked up, where DFlash's count takes every weight for a GEMM's.
        codebook_weights = sum(math.prod(self.shapes[name]) for name in CODEBOOKS)
        flops = work.flops - 2 * codebook_weights * rows
        # A sublayer also keeps its convolved input, a padded copy of its input and of its output, and the kernels.
        padded = sizes.hidden_size * (sizes.block_size + sizes.conv_kernel_size - 1) / sizes.block_size
        kept_by_sublayer = sizes.hidden_size + 2 * padded + sizes.dynamic_kernel_size
        # The selector keeps its input, and a codebook's row for each candidate.
        kept_by_selector = sizes.hidden_size + sizes.selector_top_k * sizes.selector_rank
        kept_per_row = 2 * sizes.num_hidden_layers * kept_by_sublayer + kept_by_selector
        return DraftWork(flops, rows, kept_elements=work.kept_elements + rows * kept_per_row)
