"""Turns the arguments of `GPTModel`'s forward into a micro-batch.

Under CP, Megatron cuts each document into 2 * CP pieces and gives a rank one from each end. Our layers hold one run of
the whole sequence instead, so the integer inputs are gathered and cut again, and the output is put back in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.microbatch import IGNORE, HostBatch


@dataclass(frozen=True)
class GptArguments:
    """Each tensor is this CP rank's [batch, seq], or None where the host gave this stage none."""

    input_ids: Tensor | None
    position_ids: Tensor | None  # It may also have one row for all, or M-RoPE's axes in front.
    attention_mask: Tensor | None  # Hugging Face's [batch, seq], or Megatron's [batch, 1, query, key]
    labels: Tensor | None
    loss_mask: Tensor | None
    padding_mask: Tensor | None
    packed_seq_params: PackedSeqParams | None

    def on_host(
        self, shape: tuple[int, int], config: TransformerConfig, groups: Any, device: torch.device
    ) -> "Gathered":
        """Gathers the micro-batch. `shape` is that of this CP rank's tokens."""
        (batch, own), cp = shape, groups.cp
        documents, seq = _documents(self.packed_seq_params, batch, own * cp.size()), own * cp.size()
        order = _megatron_order([padded for _, padded in documents] if documents else [seq], cp.size())

        def whole(name: str, given: Tensor | None) -> Tensor | None:
            if given is None:
                return None
            if given.shape != shape:
                raise UserError(f"{name} is {list(given.shape)}, and this rank's micro-batch is {list(shape)}.")
            parts = given.T.contiguous()
            if cp.size() > 1:
                parts = gather_from_sequence_parallel_region(parts.to(device), group=cp)
            return parts.cpu()[order.flatten().argsort()].T

        tokens = whole("input_ids", self.input_ids)
        labels = whole("labels", self.labels)
        weights = whole("loss_mask", self.loss_mask)
        padding = whole("padding_mask", self._padding(shape))
        runs = [run for real, padded in documents for run in ((real, True), (padded - real, False)) if run[0]]
        spans, is_real = zip(*runs or [(seq, True)] * batch, strict=True)
        real = torch.tensor(is_real).repeat_interleave(torch.tensor(spans)).view(batch, seq)
        tokens = torch.zeros(batch, seq, dtype=torch.long) if tokens is None else tokens.long()
        real = real if padding is None else real & ~padding.bool()
        host = HostBatch(tokens, tokens, real, spans, bool(documents), config.sequence_parallel, groups, device)
        for axis in self._position_axes(shape):
            _require_consecutive(whole("position_ids", axis), host)
        wanted = labels
        if wanted is None and weights is None:
            # Nothing says which tokens are prompts or padding, so the head has no target.
            wanted = torch.full_like(tokens, IGNORE)
        elif wanted is None:
            # As in megatron-core 0.21, the tokens are then their own labels, and the mask is one of tokens too.
            wanted = tokens.roll(-1, 1).where(host.has_ahead(1), IGNORE)
            weights = None if weights is None else weights.roll(-1, 1)
        weights = (wanted >= 0) * (1.0 if weights is None else weights.float())
        host = replace(host, labels=wanted.long().where(weights != 0, IGNORE), weights=weights)
        return Gathered(host, order[cp.rank()], None if labels is None else labels[:, order[cp.rank()]].long())

    def _padding(self, shape: tuple[int, int]) -> Tensor | None:
        """Returns `padding_mask`, or else the padding that `attention_mask` marks."""
        if self.padding_mask is not None or self.attention_mask is None or self.packed_seq_params is not None:
            return self.padding_mask
        if self.attention_mask.dim() == 2:
            return ~self.attention_mask.bool()
        hidden_from_last_query = self.attention_mask[:, 0, -1].bool()
        return hidden_from_last_query if hidden_from_last_query.shape == shape else None

    def _position_axes(self, shape: tuple[int, int]) -> list[Tensor]:
        if self.position_ids is None:
            return []
        axes = self.position_ids if self.position_ids.dim() == 3 else [self.position_ids]
        one_row_for_all = ((shape[1],), (1, shape[1]))
        return [axis.expand(shape) if axis.shape in one_row_for_all else axis for axis in axes]


def _require_consecutive(positions: Tensor | None, host: HostBatch) -> None:
    """Attention reads only differences of positions inside a document, so where a document begins can't matter."""
    assert positions is not None
    following = positions.roll(-1, 1)
    is_irregular = host.has_ahead(1) & (following != positions + 1)
    if not is_irregular.any():
        return
    before = int(positions[is_irregular][0])
    after = int(following[is_irregular][0])
    problem = "start again" if after < before else "don't rise by 1"
    raise UserError(
        f"position_ids {problem} inside a document: {after} follows {before}. Give packed documents as "
        "packed_seq_params on every stage, and mark padding with attention_mask or padding_mask."
    )


class Gathered(NamedTuple):
    batch: HostBatch  # its labels are those that `loss_mask` leaves
    own_places: Tensor  # [seq / CP]: where this CP rank's tokens lie in the whole sequence
    own_labels: Tensor | None  # [batch, seq / CP], as the host gave them


def _documents(packing: PackedSeqParams | None, batch: int, seq: int) -> list[tuple[int, int]]:
    """Returns each document's length, without and with the padding after it."""
    if packing is None:
        return []
    if packing.qkv_format != "thd" or batch != 1 or getattr(packing, "local_cp_size", None):
        raise UserError('packed_seq_params needs qkv_format="thd", a batch of one row, and no local_cp_size.')
    bounds = packing.cu_seqlens_q.flatten().tolist()
    padded = bounds if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded.flatten().tolist()
    real, whole = ([end - start for start, end in pairwise(each)] for each in (bounds, padded))
    documents = [*zip(real, whole, strict=False), (0, seq - padded[-1])]
    if padded[0] or len(real) != len(whole) or any(not 0 <= length <= room for length, room in documents):
        raise UserError(
            f"packed_seq_params' cu_seqlens_q must rise from 0 to at most the {seq} tokens of all CP ranks."
        )
    return documents


def _megatron_order(lengths: Sequence[int], cp: int) -> Tensor:
    """Returns [CP, seq / CP]: the places in the whole sequence of each CP rank's tokens."""
    places = torch.arange(sum(lengths))
    if cp == 1:
        return places[None]
    if uneven := [length for length in lengths if length % (2 * cp)]:
        raise UserError(f"Context parallelism needs sequences padded to a multiple of {2 * cp}; one has {uneven[0]}.")
    pieces = [document.view(2 * cp, len(document) // (2 * cp)) for document in places.split(list(lengths))]
    return torch.cat([torch.cat([each[:cp], each[cp:].flip(0)], dim=1) for each in pieces], dim=1)


def require_causal(attention_mask: Tensor | None) -> None:
    """Refuses an unpacked row that is not one document from its first token on. GDN can honour no other mask."""
    if attention_mask is None:
        return
    # Megatron's 4-D masks are true where a key is hidden, and Hugging Face's 2-D ones where it is seen.
    hidden = attention_mask.bool() if attention_mask.dim() == 4 else ~attention_mask.bool()
    if (hidden[..., :-1] & ~hidden[..., 1:]).any():
        raise UserError(
            "attention_mask hides a token from later ones. "
            "Pad on the right, and give packed documents as packed_seq_params on every stage."
        )
