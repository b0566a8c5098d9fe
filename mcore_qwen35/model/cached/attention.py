"""Attention over a KV cache. A rejected draft needs no undoing: its position is masked until it is written again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.model.attention import GatedAttention
from mcore_qwen35.model.cached.batch import Batch, Span
from mcore_qwen35.model.cached.rounds import Move, Round

_GROWTH = 1.25


class KeyValues:
    """One layer's KV cache, which grows with the longest request."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held = torch.empty(2, slots, 0, 0, 0)  # keys and values, each [slots, heads, capacity, dim]

    def settle(self, work: Round) -> None:
        """Brings the cache up to date, before the round's blocks run."""
        for move in work.moves:
            self._copy(move)

    def write(self, span: Span, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [rows, width, heads, dim], and returns all that the block's rows hold, as [rows, heads, end, dim]."""
        block = span.block
        capacity = self._held.shape[3]
        if span.end > capacity:
            grown = key.new_zeros(2, self._slots, key.shape[2], int(span.end * _GROWTH) + 64, key.shape[3])
            if capacity:
                grown[:, :, :, :capacity] = self._held
            self._held = grown
        if block.source is not None and block.source != block.slot:
            self._copy(Move(block.source, block.slot, block.starts[0]))
        keys, values = self._held
        keys[span.slots, :, span.positions] = key
        values[span.slots, :, span.positions] = value
        return keys[block.slots, :, : span.end], values[block.slots, :, : span.end]

    def _copy(self, move: Move) -> None:
        self._held[:, move.target, :, : move.length] = self._held[:, move.source, :, : move.length]


class CachedAttention(KeyValues):
    def __init__(self, attention: GatedAttention, slots: int) -> None:
        super().__init__(slots)
        self._attention = attention

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        query, gate, key, value = self._attention.project(hidden, batch.angles)
        attended = batch.by_block(self._attend, query, key, value)
        output, _ = self._attention.project_back(attended, gate)
        return output

    def _attend(self, span: Span, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.write(span, key, value)
        width = query.shape[1]
        if span.block.is_tentative:
            is_ragged = width > 1 or min(span.block.starts) + 1 < span.end
            return attend_to_cache(query, keys, values, span.visible if is_ragged else None)
        # A piece of a prompt is too long to repeat its mask for each head.
        grouped = query[0].transpose(0, 1).unflatten(0, (key.shape[2], -1))
        per_kv_head = grouped.shape[1]
        keys = keys[0, :, None].expand(-1, per_kv_head, -1, -1)
        values = values[0, :, None].expand(-1, per_kv_head, -1, -1)
        mask = span.visible if span.end > width else None
        output = F.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None)
        return output.flatten(0, 1).transpose(0, 1)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Attends with [rows, width, heads, dim] to what `KeyValues.write` returns. A mask is [rows, 1, width, end].

    A KV head's queries are taken as one run of tokens, so its cache is read once.
    """
    rows, width, heads, dim = query.shape
    kv_heads = keys.shape[1]
    if mask is not None:
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    output = F.scaled_dot_product_attention(query.transpose(1, 2).reshape(rows, kv_heads, -1, dim), keys, values, mask)
    return output.reshape(rows, heads, width, dim).transpose(1, 2)
