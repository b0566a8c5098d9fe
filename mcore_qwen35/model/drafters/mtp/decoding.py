"""Drafts with the MTP head, a token at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mcore_qwen35.compat.versions import layer_inside_mtp
from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.cached.batch import Batch
from mcore_qwen35.model.cached.layers import CachedLayer
from mcore_qwen35.model.cached.rounds import Block, Round, Verdict
from mcore_qwen35.model.drafters.mtp.module import join
from mcore_qwen35.model.drafters.protocol import Pick

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


class MtpProposer:
    """Drafts as vLLM does. The head's rows for accepted tokens are made anew from the target's states."""

    def __init__(self, chunk: ModelChunk, slots: int, device: torch.device) -> None:
        self._chunk = chunk
        self._head = chunk.mtp.layers[0]
        self._device = device
        self._layer = CachedLayer(layer_inside_mtp(self._head), slots)

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        self._layer.mixer.settle(work)
        judged = list(zip(work.draws, verdicts, strict=True))

        # The first step runs on all of the round's tokens. Each pairs its hidden state with the token that follows it.
        # Rows past a rejection read whatever follows them. They are masked, and written again before they are read.
        next_tokens = []
        for block in work.blocks:
            for row in block.tokens:
                next_tokens += [*row[1:], block.following or 0]
        last_accepted = [draw.at + verdict.accepted for draw, verdict in judged]
        for at, verdict in zip(last_accepted, verdicts, strict=True):
            next_tokens[at] = verdict.token
        embeddings = self._chunk.embedding(torch.tensor([next_tokens], device=self._device), None)
        image_places = work.image_places(1)
        if image_places:
            embeddings[image_places] = states[IMAGE_EMBEDDINGS]
        hidden = self._step(work, work.blocks, states[HIDDEN], embeddings)[last_accepted]
        if not work.draws:
            return []

        # Each later step runs on one token a draw: the draft before.
        drafts = [pick(hidden)[:, 0]]
        lags = [draw.lag for draw in work.draws]
        for step in range(1, work.drafts):
            starts = [draw.position + verdict.accepted + step for draw, verdict in judged]
            # The drafts stay on the device, so the block gives only the shape.
            block = Block(work.first_slot, [[0]], starts, is_tentative=True, lags=lags)
            hidden = self._step(work, [block], hidden, self._chunk.embedding(drafts[-1][None], None))
            drafts.append(pick(hidden)[:, 0])
        return torch.stack(drafts, dim=1).tolist()

    def _step(self, work: Round, blocks: list[Block], hidden: Tensor, next_embeddings: Tensor) -> Tensor:
        joined = join(self._head, hidden, next_embeddings, self._chunk.tp_group)
        batch = Batch(blocks, work.group, self._chunk.architecture, self._device)
        return self._head.final_layernorm(self._layer(joined, batch))
