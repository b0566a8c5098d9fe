"""Turns the arguments of `GPTModel`'s forward into a micro-batch.

Under CP, Megatron cuts each document into 2 * CP pieces and gives a rank one from each end. Our layers hold one
contiguous run of the sequence instead, so the integer inputs are gathered and cut again, and the output is put back in
Megatron's order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.microbatch import IGNORE, HostBatch

Returns = Literal["losses", "logits", "log_probs", "log_probs_and_entropy", "hidden_states", "values"]


class Gathered(NamedTuple):
    batch: HostBatch  # its labels are those that `loss_mask` leaves
    order: Tensor  # [CP, seq / CP]: where each CP rank's tokens lie in the whole sequence
    own_places: Tensor  # this CP rank's row of that
    own_labels: Tensor | None  # [batch, seq / CP], as the host gave them


class _Document(NamedTuple):
    length: int
    padded_length: int  # with the padding after it


@dataclass(frozen=True)
class GptArguments:
    """Each tensor is this CP rank's [batch, seq], or None where the host gave this stage none."""

    input_ids: Tensor | None
    position_ids: Tensor | None  # It may also have one row for all, or M-RoPE's axes in front.
    attention_mask: Tensor | None  # Hugging Face's [batch, seq], or Megatron's [batch, 1, query, key]
    labels: Tensor | None
    loss_mask: Tensor | None
    packed_seq_params: PackedSeqParams | None
    padding_mask: Tensor | None
    runtime_gather_output: bool
    # `GPTModel` has none of the rest. `ModelChunk.forward` says what they are.
    returns: Returns | None = None
    temperature: float | Tensor | None = None
    routed_experts: Tensor | None = None
    record_experts: bool = False
    loss_mask_is_shifted: bool = False
    mtp_num_tokens: float | None = None

    def require_causal(self) -> None:
        """Refuses an unpacked row that is not one document from its first token on. GDN can honour no other mask."""
        mask = self.attention_mask
        if mask is None or self.packed_seq_params is not None:
            return
        # Megatron's 4-D masks are true where a key is masked, and Hugging Face's 2-D ones where it is seen.
        masked = mask.bool() if mask.dim() == 4 else ~mask.bool()
        if (masked[..., :-1] & ~masked[..., 1:]).any():
            raise UserError(
                "attention_mask hides a token from later ones. "
                "Pad on the right, and give packed documents as packed_seq_params on every stage."
            )

    def on_host(
        self, shape: tuple[int, int], config: TransformerConfig, groups: ProcessGroupCollection, device: torch.device
    ) -> Gathered:
        """Gathers the whole micro-batch from all CP ranks. `shape` is that of this CP rank's tokens."""
        cp_group = groups.cp
        batch, local_seq = shape
        seq = local_seq * cp_group.size()
        documents = _documents(self.packed_seq_params, batch, seq)
        padded_lengths = [document.padded_length for document in documents] or [seq]
        order = context_parallel_order(padded_lengths, cp_group.size())

        def gather(name: str, given: Tensor | None) -> Tensor | None:
            if given is None:
                return None
            if given.shape != shape:
                raise UserError(f"{name} is {list(given.shape)}, and this rank's micro-batch is {list(shape)}.")
            parts = given.T.contiguous()
            if cp_group.size() > 1:
                parts = gather_from_sequence_parallel_region(parts.to(device), group=cp_group)
            return parts.cpu()[order.flatten().argsort()].T

        tokens = gather("input_ids", self.input_ids)
        labels = gather("labels", self.labels)
        loss_mask = gather("loss_mask", self.loss_mask)
        padding = gather("padding_mask", self._padding(shape))

        spans, real = _spans(documents, batch, seq)
        tokens = torch.zeros(batch, seq, dtype=torch.long) if tokens is None else tokens.long()
        if padding is not None:
            real = real & ~padding.bool()
        host = HostBatch(
            tokens=tokens,
            labels=tokens,  # until `_with_labels` replaces them
            real=real,
            spans=spans,
            packed=bool(documents),
            sequence_parallel=config.sequence_parallel,
            groups=groups,
            device=device,
        )
        for axis in self._position_axes(shape):
            _require_consecutive(gather("position_ids", axis), host)
        host = _with_labels(host, labels, loss_mask, self.loss_mask_is_shifted)

        own_places = order[cp_group.rank()]
        own_labels = None if labels is None else labels[:, own_places].long()
        return Gathered(host, order, own_places, own_labels)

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


def _documents(packing: PackedSeqParams | None, batch: int, seq: int) -> list[_Document]:
    """Returns a packed row's documents. The last is empty, and its padding fills the row."""
    if packing is None:
        return []
    if packing.qkv_format != "thd" or batch != 1 or getattr(packing, "local_cp_size", None):
        raise UserError('packed_seq_params needs qkv_format="thd", a batch of one row, and no local_cp_size.')
    bounds = packing.cu_seqlens_q.flatten().tolist()
    padded_bounds = bounds if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded.flatten().tolist()
    lengths = [end - start for start, end in pairwise(bounds)]
    padded_lengths = [end - start for start, end in pairwise(padded_bounds)]
    documents = [_Document(*pair) for pair in zip(lengths, padded_lengths, strict=False)]
    documents.append(_Document(0, seq - padded_bounds[-1]))
    all_fit = all(0 <= document.length <= document.padded_length for document in documents)
    if padded_bounds[0] != 0 or len(lengths) != len(padded_lengths) or not all_fit:
        raise UserError(
            f"packed_seq_params' cu_seqlens_q must rise from 0 to at most the {seq} tokens of all CP ranks."
        )
    return documents


def context_parallel_order(lengths: Sequence[int], cp: int) -> Tensor:
    """Returns [CP, seq / CP]: the places in the whole sequence of each CP rank's tokens."""
    places = torch.arange(sum(lengths))
    if cp == 1:
        return places[None]
    for length in lengths:
        if length % (2 * cp):
            raise UserError(f"Context parallelism needs sequences padded to a multiple of {2 * cp}; one has {length}.")
    by_rank = []
    for document in places.split(list(lengths)):
        pieces = document.view(2 * cp, len(document) // (2 * cp))
        by_rank.append(torch.cat([pieces[:cp], pieces[cp:].flip(0)], dim=1))
    return torch.cat(by_rank, dim=1)


def _spans(documents: Sequence[_Document], batch: int, seq: int) -> tuple[tuple[int, ...], Tensor]:
    """Returns the lengths of all documents and runs of padding, and a [batch, seq] mask that is false for padding."""
    spans = []
    is_real = []
    for length, padded_length in documents:
        if length:
            spans.append(length)
            is_real.append(True)
        if padded_length > length:
            spans.append(padded_length - length)
            is_real.append(False)
    if not spans:  # Each unpacked row is one document.
        spans = [seq] * batch
        is_real = [True] * batch
    real = torch.tensor(is_real).repeat_interleave(torch.tensor(spans))
    return tuple(spans), real.view(batch, seq)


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


def _with_labels(host: HostBatch, labels: Tensor | None, loss_mask: Tensor | None, mask_is_shifted: bool) -> HostBatch:
    """Returns the batch with the labels and weights that the MTP loss is to use."""
    if labels is None:
        if loss_mask is None:
            # Nothing says which tokens are prompts or padding, so the head has no target.
            labels = torch.full_like(host.tokens, IGNORE)
        else:
            # As in megatron-core 0.21, the tokens are then their own labels, and the mask is one of tokens too.
            labels = host.tokens.roll(-1, 1).where(host.has_ahead(1), IGNORE)
            if not mask_is_shifted:
                loss_mask = loss_mask.roll(-1, 1)
    weights = (labels >= 0).float()
    if loss_mask is not None:
        weights = weights * loss_mask.float()
    return replace(host, labels=labels.long().where(weights != 0, IGNORE), weights=weights)
