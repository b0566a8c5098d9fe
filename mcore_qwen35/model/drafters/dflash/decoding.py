"""Drafts with DFlash: one pass over a block, whatever the number of drafts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.model.cached.attention import KeyValues, attend_to_cache
from mcore_qwen35.model.cached.batch import Span
from mcore_qwen35.model.cached.rounds import Block, Round, Verdict
from mcore_qwen35.model.drafters.dflash.module import Reach
from mcore_qwen35.model.drafters.protocol import Pick


class DFlashProposer:
    """Its caches hold the context. A block's own keys lie after that, until the next round's context replaces them."""

    def __init__(self, stage: Any, slots: int, device: torch.device) -> None:
        self._stage, self._model, self._device = stage, stage.dflash, device
        self._caches = [KeyValues(slots) for _ in self._model.layers]

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        self._extend_context(work, states)
        if not work.draws:
            return []
        stage, judged = self._stage, list(zip(work.draws, verdicts, strict=True))
        tokens = [[verdict.token, *[self._model.drafter.mask_token_id] * work.drafts] for verdict in verdicts]
        anchors = [draw.position + verdict.accepted + 1 for draw, verdict in judged]
        span = Span(Block(work.first_slot, tokens, anchors, is_tentative=True), self._device)
        # As in the dflash package, a block ends where its row must, and the slots past that are not seen.
        ends = [min(anchor + work.drafts, draw.last) for anchor, draw in zip(anchors, work.draws, strict=True)]
        keys = torch.arange(span.end, device=self._device)
        visible = keys <= torch.tensor(ends, device=self._device)[:, None, None]
        distance = span.positions[..., None] - keys
        embeddings = stage.embedding(torch.tensor(tokens, device=self._device).view(1, -1), None)[:, 0]
        biases = {
            reach: reach.bias(visible.expand_as(distance), distance, embeddings.dtype)
            for reach in set(self._model.reaches)
        }
        hidden = self._model(embeddings, span.positions.flatten(), partial(self._attend, span, biases))
        return pick(hidden.unflatten(0, (len(tokens), -1))[:, 1:]).tolist()

    def _extend_context(self, work: Round, states: dict[str, Tensor]) -> None:
        """Adds all of the round's tokens. Those of rejected drafts lie where the block goes."""
        spans, sizes = [Span(block, self._device) for block in work.blocks], [block.size for block in work.blocks]
        context = self._model.context(states)[:, 0]
        rotation = self._model.rotation(torch.cat([span.positions.flatten() for span in spans]))
        for number, cache in enumerate(self._caches):
            cache.settle(work)
            keys, values = (x.split(sizes) for x in self._model.keys_and_values(number, context, rotation))
            for span, *written in zip(spans, keys, values, strict=True):
                cache.write(span, *(x.unflatten(0, span.positions.shape) for x in written))

    def _attend(self, span: Span, biases: dict[Reach, Tensor], number: int, *own: Tensor) -> Tensor:
        queries, *written = (x.unflatten(0, span.positions.shape) for x in own)
        keys, values = self._caches[number].write(span, *written)
        return attend_to_cache(queries, keys, values, biases[self._model.reaches[number]][:, None]).flatten(0, 1)
