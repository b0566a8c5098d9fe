"""Attention over a KV cache. A rejected draft needs no undoing: its position is masked until it is written again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.decoding.batch import Batch, Span
from mcore_qwen35.decoding.rounds import Move, Round

_GROWTH = 1.25


class KeyValues:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held = torch.empty(2, slots, 0, 0, 0)  # keys and values, each [slots, heads, capacity, dim]

    def settle(self, work: Round) -> None:
        for move in work.moves:
            self._copy(move)

    def write(self, span: Span, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [rows, width, heads, dim], and returns all that the block's rows hold, as [rows, heads, end, dim]."""
        block, capacity = span.block, self._held.shape[3]
        if span.end > capacity:
            grown = key.new_zeros(2, self._slots, key.shape[2], int(span.end * _GROWTH) + 64, key.shape[3])
            if capacity:
                grown[:, :, :, :capacity] = self._held
            self._held = grown
        if block.source not in (None, block.slot):
            self._copy(Move(block.source or 0, block.slot, block.starts[0]))
        keys, values = self._held
        keys[span.slots, :, span.positions], values[span.slots, :, span.positions] = key, value
        return keys[block.slots, :, : span.end], values[block.slots, :, : span.end]

    def _copy(self, move: Move) -> None:
        self._held[:, move.target, :, : move.length] = self._held[:, move.source, :, : move.length]


class CachedAttention(KeyValues):
    def __init__(self, attention: Any, slots: int) -> None:
        super().__init__(slots)
        self._attention = attention

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        query, gate, key, value = self._attention.project(hidden, batch.angles)
        return self._attention.project_back(batch.by_block(self._attend, query, key, value), gate)[0]

    def _attend(self, span: Span, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.write(span, key, value)
        (rows, width, heads, dim), kv_heads = query.shape, key.shape[2]
        query = query.transpose(1, 2).reshape(rows, kv_heads, -1, width, dim)
        if span.block.is_tentative:
            # A KV head's queries are taken as one run of tokens, so its cache is read once.
            is_ragged = width > 1 or min(span.block.starts) + 1 < span.end
            mask = span.visible.repeat(1, 1, heads // kv_heads, 1) if is_ragged else None
            output = F.scaled_dot_product_attention(query.flatten(2, 3), keys, values, mask)
        else:
            keys, values = (x[0, :, None].expand(-1, heads // kv_heads, -1, -1) for x in (keys, values))
            mask = span.visible if span.end > width else None
            output = F.scaled_dot_product_attention(query[0], keys, values, mask, is_causal=mask is None)
        return output.reshape(rows, heads, width, dim).transpose(1, 2)
