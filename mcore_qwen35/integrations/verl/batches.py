"""Lays one of verl's micro-batches of nested tensors out as a chunk takes it, and its results back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.microbatch import IGNORE
from mcore_qwen35.model.router_replay import OWN_CHOICE
from mcore_qwen35.pipeline.gpt_arguments import context_parallel_order

_NOTHING = -1  # in an index: a place that holds padding


def rows_of(nested: Any) -> list[Tensor]:
    """Returns each sample's values, on the host."""
    return list(nested.values().cpu().split(nested.offsets().diff().tolist()))


def _rounded_up(length: int, multiple: int) -> int:
    return length + -length % multiple


class SampleLayout:
    """Where each token of some samples lies in this CP rank's [batch, seq].

    Args:
        lengths: Of the samples.
        packed: Whether they are joined in one row. Otherwise each has a row, as long as the longest.
        cp_group: The CP group.
        multiple: What the length of a row must be a multiple of. That includes what TP and CP need.
        min_length: Rows that are not packed are at least this long.
    """

    def __init__(
        self, lengths: Sequence[int], packed: bool, cp_group: dist.ProcessGroup, multiple: int, min_length: int = 0
    ) -> None:
        self.lengths = list(lengths)
        self.cp_group = cp_group
        cp = cp_group.size()
        self.packing = None
        if packed:
            rooms = [_rounded_up(length, 2 * cp if cp > 1 else 1) for length in lengths]
            rooms[-1] += -sum(rooms) % multiple
            bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
            padded_bounds = torch.tensor([0, *accumulate(rooms)], dtype=torch.int32)
            self.packing = PackedSeqParams("thd", bounds, bounds, padded_bounds, padded_bounds)
        else:
            rooms = [_rounded_up(max(*lengths, min_length), multiple)] * len(lengths)
        # For each place in the whole [batch, seq]: which of all the samples' tokens, laid end to end, it holds.
        token_numbers = torch.arange(sum(lengths)).split(self.lengths)
        padded = [
            torch.nn.functional.pad(numbers, (0, room - len(numbers)), value=_NOTHING)
            for numbers, room in zip(token_numbers, rooms, strict=True)
        ]
        whole = torch.cat(padded)[None] if packed else torch.stack(padded)
        order = context_parallel_order(rooms if packed else rooms[:1], cp)
        self._by_cp_rank = whole[:, order].transpose(0, 1)  # [CP, batch, seq / CP]
        self._own = self._by_cp_rank[cp_group.rank()]

    @property
    def padding_mask(self) -> Tensor | None:
        return None if self.packing else self._own == _NOTHING

    def spread(self, rows: Sequence[Tensor], fill: float) -> Tensor:
        """Returns this CP rank's [batch, seq, ...] of the samples' [length, ...] values, with `fill` for padding."""
        values = torch.cat(list(rows))
        filler = values.new_full((1, *values.shape[1:]), fill)
        return torch.cat([values, filler])[self._own]

    def collect(self, own: Tensor) -> Tensor:
        """Undoes `spread`, over all CP ranks, as a nested tensor. Only this rank's part carries a gradient."""
        parts = [own]
        if self.cp_group.size() > 1:
            parts = [torch.empty_like(own) for _ in range(self.cp_group.size())]
            dist.all_gather(parts, own.detach().contiguous(), group=self.cp_group)
            parts[self.cp_group.rank()] = own
        held = self._by_cp_rank.flatten()
        num_padding = len(held) - sum(self.lengths)
        places = held.argsort()[num_padding:].to(own.device)
        values = torch.stack(parts).flatten(0, 2).index_select(0, places)
        offsets = torch.tensor([0, *accumulate(self.lengths)], device=own.device)
        return torch.nested.nested_tensor_from_jagged(values, offsets)


def next_tokens(tokens: Sequence[Tensor]) -> list[Tensor]:
    """Returns each position's label. A sample's last has none."""
    return [torch.cat([row[1:], row.new_full((1,), IGNORE)]) for row in tokens]


def supervised_labels(batch: Any, lengths: Sequence[int]) -> list[Tensor]:
    """Returns the weight of each position's label. verl's `loss_mask` marks tokens, and in RL just the response's."""
    mask = batch["loss_mask"]
    if mask.is_nested:
        masks = rows_of(mask)
    else:
        response_lengths = batch["attention_mask"][:, -mask.shape[1] :].sum(1).tolist()
        masks = [row[:length] for row, length in zip(mask.cpu(), response_lengths, strict=True)]
    shifted = []
    for row, length in zip(masks, lengths, strict=True):
        of_tokens = torch.nn.functional.pad(row.float(), (length - len(row), 1))
        shifted.append(of_tokens[1:])
    return shifted


def replayed_experts(batch: Any, lengths: Sequence[int], from_rollout: bool) -> list[Tensor]:
    """Returns each sample's [length, layers, top-k].

    A rollout never runs its last token, and has no choices for a sample without a response. After the last turn that
    it generated, verl leaves zeros. There the routers choose.
    """
    if batch.get("routed_experts") is None:
        raise UserError("router_replay is on, and the batch has no routed_experts.")
    response_tokens = [int(row.sum()) for row in batch["response_mask"].unbind()] if from_rollout else lengths
    rows = []
    for given, length, responded in zip(rows_of(batch["routed_experts"]), lengths, response_tokens, strict=True):
        known = length - 1 if from_rollout else length
        if len(given) not in (known, length):
            raise UserError(f"routed_experts has {len(given)} rows for a sample of {length} tokens.")
        row = torch.full((length, *given.shape[1:]), OWN_CHOICE)
        if responded:
            row[:known] = given[:known]
        if from_rollout:
            row[(row == 0).flatten(1).all(1)] = OWN_CHOICE
        rows.append(row)
    return rows
