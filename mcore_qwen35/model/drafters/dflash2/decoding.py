"""Drafts with DFlash2: one pass over a block, and then a walk through its slots' candidates."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mcore_qwen35.model.drafters.dflash.decoding import DFlashProposer
from mcore_qwen35.model.drafters.dflash2.selector import Selector
from mcore_qwen35.model.drafters.protocol import Pick

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


class DFlash2Proposer(DFlashProposer):
    def __init__(self, chunk: ModelChunk, slots: int, device: torch.device, selector: Selector) -> None:
        super().__init__(chunk, slots, device)
        self._selector = selector

    def _choose(self, hidden: Tensor, anchor_tokens: Tensor, pick: Pick) -> Tensor:
        draws, slots, _ = hidden.shape
        logits, candidates = self._selector.candidates(hidden.flatten(0, 1), self._chunk.output_weight)
        logits = logits.view(draws, slots, -1)
        candidates = candidates.view(draws, slots, -1)
        path = [anchor_tokens]
        for slot in range(slots):
            transitions = self._selector.transition_scores(hidden[:, slot], path[-1], candidates[:, slot])
            path.append(pick.among(candidates[:, slot], logits[:, slot] + transitions))
        return torch.stack(path[1:], dim=1)
