"""One micro-batch, as the stages of one rank need it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.model.router_replay import LayerChoices

IGNORE = -100


class Packing(PackedSeqParams):
    """Megatron hands this object to every layer. Ours also read the documents from it."""

    def __init__(self, documents: Documents) -> None:
        bounds = documents.bounds
        longest = max(documents.lengths)
        super().__init__("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
        self.documents = documents


@dataclass(frozen=True)
class Targets:
    """The supervised tokens of one loss."""

    rows: Tensor  # [n]: indices into this CP rank's flattened [seq, batch] hidden states
    labels: Tensor  # [n]
    weights: Tensor | None = None  # [n], where the tokens don't all weigh 1


@dataclass(frozen=True)
class DraftStep:
    """The k-th of the tokens that a drafter predicts in a row, for all of its rows."""

    padding: Tensor | None
    targets: Targets
    teacher_rows: Tensor  # [n]: in the whole sequence, the rows from which the model predicts the same tokens
    # [n], on the host: the place in the run of the token that each target is drafted from. Those of one place are a
    # chain, which a round of decoding accepts up to its first rejection.
    origins: Tensor
    predecessors: Tensor | None = None  # [n]: the token before each target, for a drafter with a selector


def chain_table(origins: Sequence[Tensor]) -> Tensor:
    """Returns [chains, steps] indices into all steps' targets laid end to end, and -1 where a chain has none."""
    places, chain_of_target = torch.cat(list(origins)).unique(return_inverse=True)
    step_of_target = torch.cat([torch.full_like(of_step, step) for step, of_step in enumerate(origins)])
    table = torch.full((len(places), len(origins)), -1)
    return table.index_put_((chain_of_target, step_of_target), torch.arange(len(chain_of_target)))


@dataclass(frozen=True)
class ImageRows:
    """The embeddings of a rank's share of the sequence that come from the vision tower."""

    at: Tensor  # [2, n]: places in [seq, batch]
    sources: Tensor  # [n], then padding: rows of the tower's output

    def put(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """Returns `embeddings` with `rows` at their places."""
        return embeddings.index_put(tuple(self.at), rows[: self.at.shape[1]])


@dataclass(frozen=True)
class Images:
    patches: Sequence[Future[Tensor]]  # only where the tower is
    grids: Sequence[tuple[int, int]]
    own: ImageRows
    ahead: ImageRows  # of the next tokens, for the MTP head


@dataclass(frozen=True)
class MicroBatch:
    """One rank's share of a micro-batch, on its device.

    Tensors hold this CP rank's run of the sequence, and padding masks only this SP rank's part of that run. `packing`
    describes the whole sequence.
    """

    tokens: Tensor  # [batch, seq]
    positions: Tensor  # [seq]; with images M-RoPE's [3, seq, batch]
    padding: Tensor | None  # [batch, seq], true where the router's statistics skip a token
    packing: Packing | None
    lm_targets: Targets
    real_tokens: int
    drafts: tuple[DraftStep, ...] = ()
    drafter_inputs: Any = None  # whatever else the drafter's `prepare` returned
    images: Images | None = None
    attended: int = 0  # the sum of the squares of the documents' lengths, or this CP rank's part of it
    first_sample: int = 0  # the position in the run of its first row
    share: int = 0  # which of the sequence's equal runs this rank's hidden states hold
    expert_choices: Sequence[LayerChoices] | None = None  # for each layer of one stage, to record or replay
    # In a layout with no trunk: waits for this rank's share of the trunk's named tensors, which are on the host.
    stored_states: Callable[[], Mapping[str, Tensor]] | None = None

    @property
    def image_length(self) -> int:
        """Returns the length of the image embeddings in the relay."""
        return len(self.images.ahead.sources) // len(self.tokens) if self.images else 0


@dataclass(frozen=True)
class HostBatch:
    """A whole micro-batch on the host, from which a rank cuts its share.

    All shifting happens here, before the sequence is split, so no rank needs a token from its neighbour.
    """

    tokens: Tensor  # [batch, seq]; packed rows lie end to end in a batch of one
    labels: Tensor  # [batch, seq]: the token that each position predicts, or IGNORE
    real: Tensor  # [batch, seq], false for padding
    spans: Sequence[int]  # the lengths of all documents and runs of padding, in order
    packed: bool
    sequence_parallel: bool
    groups: ProcessGroupCollection
    device: torch.device
    weights: Tensor | None = None  # [batch, seq]: of each label's loss
    samples: range = range(1)  # each row's number in the run, before packing
    seed: int = 0

    @cached_property
    def positions(self) -> Tensor:
        """Returns each token's position in its document, as [batch, seq]."""
        return Documents.of(self.spans).positions.view(self.tokens.shape)

    @property
    def first_place(self) -> int:
        """Returns the number of tokens before this micro-batch in the run, with padding."""
        return self.samples[0] * self.tokens.numel() // len(self.samples)

    @property
    def share(self) -> tuple[int, int]:
        """Returns which of how many equal runs of the sequence this rank's hidden states hold."""
        sp_size = self.groups.tp.size() if self.sequence_parallel else 1
        sp_rank = self.groups.tp.rank() % sp_size
        index = self.groups.cp.rank() * sp_size + sp_rank
        return index, self.groups.cp.size() * sp_size

    def has_ahead(self, steps: int) -> Tensor:
        """Returns where the token `steps` on is in the same document."""
        both_are_real = self.real & self.real.roll(-steps, 1)
        in_same_document = self.positions.roll(-steps, 1) == self.positions + steps
        return both_are_real & in_same_document

    def on_cp_rank(self, x: Tensor) -> Tensor:
        """Returns this CP rank's run of a tensor whose last axis is the sequence."""
        return x.chunk(self.groups.cp.size(), dim=-1)[self.groups.cp.rank()]

    def to_device(self, x: Tensor) -> Tensor:
        return x.contiguous().to(self.device, non_blocking=True)

    def labels_ahead(self, steps: int) -> Tensor:
        """Returns the label of the position `steps` on, where that is in the same document."""
        return self.labels.roll(-steps, 1).where(self.has_ahead(steps), IGNORE)

    def targets(self, steps: int) -> Targets:
        """Returns this CP rank's rows that have a label `steps` on."""
        labels = self.on_cp_rank(self.labels_ahead(steps)).T.flatten()
        rows = (labels != IGNORE).nonzero()[:, 0]
        weights = None
        if self.weights is not None:
            weights = self.on_cp_rank(self.weights.roll(-steps, 1)).T.flatten()[rows]
        return Targets(
            rows=self.to_device(rows),
            labels=self.to_device(labels[rows]),
            weights=None if weights is None else self.to_device(weights),
        )

    def padding(self, counted: Tensor) -> Tensor | None:
        """Returns this rank's mask of the tokens that the router's statistics skip: those that are not `counted`."""
        # The router divides by its number of tokens, so a micro-batch with none is left unmasked.
        if counted.all() or not counted.any():
            return None
        share, shares = self.share
        return self.to_device((~counted).chunk(shares, dim=-1)[share])

    def draft_step(self, step: int) -> DraftStep:
        """Returns the step of a drafter whose output has a row t for each token, which predicts token t + step + 1."""
        targets = self.targets(step)
        batch, seq = self.tokens.shape
        # A row's teacher is `step` tokens on, in the flattened [seq, batch] of the whole sequence.
        tokens_before_this_rank = self.groups.cp.rank() * (seq // self.groups.cp.size())
        teacher_offset = (tokens_before_this_rank + step) * batch
        places = self.on_cp_rank(self.first_place + torch.arange(batch * seq).view(batch, seq))
        is_supervised = self.on_cp_rank(self.labels_ahead(step)) != IGNORE
        return DraftStep(
            padding=self.padding(self.has_ahead(step)),
            targets=targets,
            teacher_rows=targets.rows + teacher_offset,
            origins=places.T[is_supervised.T],
        )

    def microbatch(self, drafts: tuple[DraftStep, ...] = (), drafter_inputs: Any = None) -> MicroBatch:
        """Cuts this rank's share, and sends it to the device. The arguments are what `Drafter.prepare` returns."""
        positions = self.positions[0] if self.packed else torch.arange(self.tokens.shape[1])
        return MicroBatch(
            tokens=self.to_device(self.on_cp_rank(self.tokens)),
            positions=self.to_device(self.on_cp_rank(positions)),
            padding=self.padding(self.real),
            packing=Packing(Documents.of(self.spans, self.device)) if self.packed else None,
            lm_targets=self.targets(0),
            real_tokens=int(self.on_cp_rank(self.real).sum()),
            drafts=drafts,
            drafter_inputs=drafter_inputs,
            # Over a document of n tokens, 2 * position + 1 adds up to n squared.
            attended=int(self.on_cp_rank((2 * self.positions + 1) * self.real).sum()),
            first_sample=self.samples[0],
            share=self.share[0],
        )
