"""Drafts with the MTP head, a token at a time."""

from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.compat.versions import layer_inside_mtp
from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.cached.batch import Batch
from mcore_qwen35.model.cached.layers import CachedLayer
from mcore_qwen35.model.cached.rounds import Block, Round, Verdict
from mcore_qwen35.model.drafters.mtp.module import join
from mcore_qwen35.model.drafters.protocol import Pick


class MtpProposer:
    """Drafts as vLLM does. The head's rows for accepted tokens are made anew from the target's states."""

    def __init__(self, stage: Any, slots: int, device: torch.device) -> None:
        self._stage, self._head, self._device = stage, stage.mtp.layers[0], device
        self._layer = CachedLayer(layer_inside_mtp(self._head), slots)

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        self._layer.mixer.settle(work)
        # Rows past a rejection read whatever follows them. They are masked, and written again before they are read.
        following = [
            token for block in work.blocks for row in block.tokens for token in (*row[1:], block.following or 0)
        ]
        last = [draw.at + verdict.accepted for draw, verdict in zip(work.draws, verdicts, strict=True)]
        for at, verdict in zip(last, verdicts, strict=True):
            following[at] = verdict.token
        embeddings = self._stage.embedding(torch.tensor([following], device=self._device), None)
        if places := work.image_places(1):
            embeddings[places] = states[IMAGE_EMBEDDINGS]
        hidden = self._step(work, work.blocks, states[HIDDEN], embeddings)[last]
        if not work.draws:
            return []
        drafts = [pick(hidden)[:, 0]]
        for step in range(1, work.drafts):
            starts = [
                draw.position + verdict.accepted + step for draw, verdict in zip(work.draws, verdicts, strict=True)
            ]
            # The drafts stay on the device, so the block gives only the shape.
            block = Block(work.first_slot, [[0]], starts, is_tentative=True, lags=[draw.lag for draw in work.draws])
            hidden = self._step(work, [block], hidden, self._stage.embedding(drafts[-1][None], None))
            drafts.append(pick(hidden)[:, 0])
        return torch.stack(drafts, dim=1).tolist()

    def _step(self, work: Round, blocks: list[Block], hidden: Tensor, next_embeddings: Tensor) -> Tensor:
        stage = self._stage
        joined = join(self._head, hidden, next_embeddings, stage.tp_group)
        return self._head.final_layernorm(
            self._layer(joined, Batch(blocks, work.group, stage.architecture, self._device))
        )
