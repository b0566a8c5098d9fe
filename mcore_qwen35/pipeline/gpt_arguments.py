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

        def whole(name: str) -> Tensor | None:
            if (given := getattr(self, name)) is None:
                return None
            if given.shape != shape:
                raise UserError(f"{name} is {list(given.shape)}, and this rank's micro-batch is {list(shape)}.")
            parts = given.T.contiguous()
            if cp.size() > 1:
                parts = gather_from_sequence_parallel_region(parts.to(device), group=cp)
            return parts.cpu()[order.flatten().argsort()].T

        tokens, labels, weights, padding = map(whole, ("input_ids", "labels", "loss_mask", "padding_mask"))
        runs = [run for real, padded in documents for run in ((real, True), (padded - real, False)) if run[0]]
        spans, is_real = zip(*runs or [(seq, True)] * batch, strict=True)
        real = torch.tensor(is_real).repeat_interleave(torch.tensor(spans)).view(batch, seq)
        tokens = torch.zeros(batch, seq, dtype=torch.long) if tokens is None else tokens.long()
        real = real if padding is None else real & ~padding.bool()
        host = HostBatch(tokens, tokens, real, spans, bool(documents), config.sequence_parallel, groups, device)
        wanted = labels
        if wanted is None:
            # As in megatron-core 0.21, the tokens are then their own labels, and the mask is one of tokens too.
            wanted = tokens.roll(-1, 1).where(host.has_ahead(1), IGNORE)
            weights = None if weights is None else weights.roll(-1, 1)
        weights = (wanted >= 0) * (1.0 if weights is None else weights.float())
        host = replace(host, labels=wanted.long().where(weights != 0, IGNORE), weights=weights)
        return Gathered(host, order[cp.rank()], None if labels is None else labels[:, order[cp.rank()]].long())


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


def require_causal(attention_mask: Tensor | None, position_ids: Tensor | None) -> None:
    """Refuses an unpacked row that is not one document from its first token on. GDN can honour no other mask."""
    problem = None
    if attention_mask is not None:
        # Megatron's 4-D masks are true where a key is hidden, and Hugging Face's 2-D ones where it is seen.
        hidden = attention_mask.bool() if attention_mask.dim() == 4 else ~attention_mask.bool()
        if (hidden[..., :-1] & ~hidden[..., 1:]).any():
            problem = "attention_mask hides a token from later ones"
    if position_ids is not None:
        steps = position_ids.diff()
        if (((steps < 0).cumsum(-1) > 0) & (steps > 0)).any():
            problem = "position_ids start again inside a row"
    if problem:
        raise UserError(f"{problem}. Pad on the right, and give packed documents as packed_seq_params on every stage.")
