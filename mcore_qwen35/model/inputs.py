"""One micro-batch, as the stages of one rank need it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from mcore_qwen35.config.sizes import Sizes
from mcore_qwen35.kernels.documents import Documents

IGNORE = -100


class Packing(PackedSeqParams):
    """Megatron hands this object to every layer. Ours also read the documents from it."""

    def __init__(self, documents: Documents) -> None:
        bounds, longest = documents.bounds, max(documents.lengths)
        super().__init__("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
        self.documents = documents


@dataclass(frozen=True)
class Targets:
    """The supervised tokens of one loss."""

    rows: Tensor  # [n]: indices into this CP rank's flattened [seq, batch] hidden states
    labels: Tensor  # [n]


@dataclass(frozen=True)
class DraftStep:
    """Step k of the MTP head, whose row t reads token t + k and predicts token t + k + 1; or DFlash's slot k."""

    padding: Tensor | None
    targets: Targets
    teacher_rows: Tensor  # [n]: in the whole sequence, the rows from which the model predicts the same tokens


@dataclass(frozen=True)
class ImageRows:
    """The embeddings of a rank's share of the sequence that come from the vision tower."""

    at: Tensor  # [2, n]: places in [seq, batch]
    sources: Tensor  # [n], then padding: rows of the tower's output

    def put(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        return embeddings.index_put(tuple(self.at), rows[: self.at.shape[1]])


@dataclass(frozen=True)
class Images:
    patches: Sequence[Future[Tensor]]  # only where the tower is
    grids: Sequence[tuple[int, int]]
    own: ImageRows
    ahead: ImageRows  # of the next tokens, for the MTP head


@dataclass(frozen=True)
class Blocks:
    """DFlash's. Places count through the micro-batch's sequences laid end to end."""

    tokens: Tensor  # [1, blocks * slots] of this CP rank
    anchors: Tensor  # the place of each of this SP rank's blocks
    starts: Tensor  # and of its document
    positions: Tensor  # of every place, in its document
    rows_at_once: int
    contexts: Sequence[slice]  # the places that each such run of rows sees


@dataclass(frozen=True)
class Inputs:
    """Tensors hold this CP rank's run of the sequence; masks only its SP rank's part of that. `packing` is whole."""

    tokens: Tensor  # [batch, seq]
    next_tokens: Tensor  # [steps * batch, seq]: what the MTP head embeds
    positions: Tensor  # [seq]; with images M-RoPE's [3, seq, batch]
    padding: Tensor | None  # [batch, seq], true where the router's statistics skip a token
    packing: Packing | None
    lm_targets: Targets
    drafts: tuple[DraftStep, ...]
    real_tokens: int
    images: Images | None = None
    blocks: Blocks | None = None

    @property
    def image_length(self) -> int:
        """Of the image embeddings in the relay."""
        return len(self.images.ahead.sources) // len(self.tokens) if self.images else 0


def spans_of(lengths: Sequence[Sequence[int]], seq: int) -> list[int]:
    """The lengths of all rows' documents, with each row's padding as one more."""
    return [length for row in lengths for length in (*row, seq - sum(row)) if length]


def sequence_share(sizes: Sizes, groups: Any) -> tuple[int, int]:
    """Which of how many equal runs of the sequence this rank's hidden states hold."""
    ways = sizes.tp if sizes.sequence_parallel else 1
    return groups.cp.rank() * ways + groups.tp.rank() % ways, sizes.cp * ways


def make_inputs(
    tokens: Tensor,
    labels: Tensor,
    lengths: Sequence[Sequence[int]],
    packed: bool,
    sizes: Sizes,
    groups: Any,
    device: torch.device,
    mtp_steps: int = 1,
) -> Inputs:
    """From [batch, seq] tokens and unshifted labels on the host; `lengths` are each row's documents, then padding.

    All shifting happens here, before the sequence is split, so no rank needs a token from its neighbour.
    """
    batch, seq = tokens.shape
    spans = spans_of(lengths, seq)
    whole = Documents.of(spans)
    real = torch.arange(seq) < torch.tensor([sum(row) for row in lengths])[:, None]
    shape = (1, batch * seq) if packed else (batch, seq)
    positions, real = whole.positions.view(shape), real.view(shape)
    tokens, labels = tokens.reshape(shape), labels.reshape(shape)

    def has_ahead(steps: int) -> Tensor:
        """Whether the token `steps` on is in the same document."""
        return real & (positions.roll(-steps, 1) == positions + steps)

    def on_cp_rank(x: Tensor) -> Tensor:
        return x.chunk(sizes.cp, dim=-1)[groups.cp.rank()]

    def moved(x: Tensor) -> Tensor:
        return x.contiguous().to(device, non_blocking=True)

    def targets(steps: int) -> Targets:
        shifted = on_cp_rank(labels.roll(-steps, 1).where(has_ahead(steps), IGNORE)).T.flatten()
        rows = (shifted != IGNORE).nonzero()[:, 0]
        return Targets(moved(rows), moved(shifted[rows]))

    def padding(counted: Tensor) -> Tensor | None:
        # The router divides by its number of tokens, so a micro-batch with none is left unmasked.
        if counted.all() or not counted.any():
            return None
        mask = on_cp_rank(~counted)
        return moved(mask.chunk(sizes.tp, dim=-1)[groups.tp.rank()] if sizes.sequence_parallel else mask)

    def draft(step: int) -> DraftStep:
        supervised = targets(step + 1)
        ahead = (groups.cp.rank() * (shape[1] // sizes.cp) + step) * shape[0]
        return DraftStep(padding(has_ahead(step)), supervised, supervised.rows + ahead)

    steps = range(1, mtp_steps + 1)
    next_tokens = [tokens.roll(-step, 1).where(has_ahead(step), 0) for step in steps]
    return Inputs(
        tokens=moved(on_cp_rank(tokens)),
        next_tokens=moved(on_cp_rank(torch.cat([tokens[:0], *next_tokens]))),
        positions=moved(on_cp_rank(positions[0] if packed else torch.arange(seq))),
        padding=padding(real),
        packing=Packing(Documents.of(spans, device)) if packed else None,
        lm_targets=targets(1),
        drafts=tuple(map(draft, steps)),
        real_tokens=int(on_cp_rank(real).sum()),
    )
