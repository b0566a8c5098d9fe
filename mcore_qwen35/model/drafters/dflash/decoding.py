"""Drafts with DFlash: one pass over a block, whatever the number of drafts."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mcore_qwen35.model.cached.attention import KeyValues, attend_to_cache
from mcore_qwen35.model.cached.batch import Span
from mcore_qwen35.model.cached.rounds import Block, Round, Verdict
from mcore_qwen35.model.drafters.dflash.module import Reach
from mcore_qwen35.model.drafters.protocol import Pick

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


class DFlashProposer:
    """Its caches hold the context. A block's own keys lie after that, until the next round's context replaces them."""

    def __init__(self, chunk: ModelChunk, slots: int, device: torch.device) -> None:
        self._chunk = chunk
        self._model = chunk.dflash
        self._device = device
        self._caches = [KeyValues(slots) for _ in self._model.layers]

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        self._extend_context(work, states)
        if not work.draws:
            return []
        masks = [self._model.drafter.mask_token_id] * work.drafts
        tokens = []
        anchors = []
        ends = []
        for draw, verdict in zip(work.draws, verdicts, strict=True):
            anchor = draw.position + verdict.accepted + 1
            tokens.append([verdict.token, *masks])
            anchors.append(anchor)
            # As in the dflash package, a block ends where its row must, and the slots past that are not seen.
            ends.append(min(anchor + work.drafts, draw.last))
        span = Span(Block(work.first_slot, tokens, anchors, is_tentative=True), self._device)

        key_positions = torch.arange(span.end, device=self._device)
        visible = key_positions <= torch.tensor(ends, device=self._device)[:, None, None]
        distance = span.positions[..., None] - key_positions
        block_tokens = torch.tensor(tokens, device=self._device)
        embeddings = self._chunk.embedding(block_tokens.view(1, -1), None)[:, 0].unflatten(0, block_tokens.shape)
        biases = {
            reach: reach.bias(visible.expand_as(distance), distance, embeddings.dtype)
            for reach in set(self._model.reaches)
        }
        hidden = self._model(embeddings, span.positions.flatten(), partial(self._attend, span, biases))
        return self._choose(hidden[:, 1:], block_tokens[:, 0], pick).tolist()

    def _choose(self, hidden: Tensor, anchor_tokens: Tensor, pick: Pick) -> Tensor:
        """Returns the [draws, drafts] tokens of the slots after the anchors. DFlash chooses each by itself."""
        return pick(hidden)

    def _extend_context(self, work: Round, states: dict[str, Tensor]) -> None:
        """Adds all of the round's tokens. Those of rejected drafts lie where the block goes."""
        spans = [Span(block, self._device) for block in work.blocks]
        sizes = [block.size for block in work.blocks]
        context = self._model.context(states)[:, 0]
        rotation = self._model.rotation(torch.cat([span.positions.flatten() for span in spans]))
        for number, cache in enumerate(self._caches):
            cache.settle(work)
            keys, values = self._model.keys_and_values(number, context, rotation)
            for span, block_keys, block_values in zip(spans, keys.split(sizes), values.split(sizes), strict=True):
                shape = span.positions.shape
                cache.write(span, block_keys.unflatten(0, shape), block_values.unflatten(0, shape))

    def _attend(
        self, span: Span, biases: dict[Reach, Tensor], number: int, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        shape = span.positions.shape
        queries = queries.unflatten(0, shape)
        all_keys, all_values = self._caches[number].write(span, keys.unflatten(0, shape), values.unflatten(0, shape))
        bias = biases[self._model.reaches[number]][:, None]
        return attend_to_cache(queries, all_keys, all_values, bias).flatten(0, 1)
