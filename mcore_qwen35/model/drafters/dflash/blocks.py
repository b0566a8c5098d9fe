"""Trains the DFlash drafter on many blocks of a sequence at once, each as it would be drafted when served.

A block begins at its anchor, and sees itself and its document's context strictly before that. The CP ranks, and with
sequence parallelism the TP ranks, deal the blocks out among them, and each gathers the whole context.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from mcore_qwen35.model.drafters.dflash.config import DFlashConfig
from mcore_qwen35.model.drafters.dflash.module import Reach, masked_attention
from mcore_qwen35.model.microbatch import IGNORE, DraftStep, HostBatch, Targets

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

# Neighbouring blocks attend together, to the part of the context that any of them sees. So the masks stay small, and
# little work is masked away.
_ROWS_AT_ONCE = 512
_ANCHOR_STREAM = 2**32 - 1  # apart from those of the data's order


def choose_anchors(candidates: Tensor, most: int, seed: int, sample: int) -> Tensor:
    """Chooses up to `most` of one sequence's `candidates`. No parallel size or batch size affects the choice."""
    if len(candidates) <= most:
        return candidates
    generator = np.random.RandomState([seed, _ANCHOR_STREAM, *divmod(sample, 2**32)])
    return candidates[np.sort(generator.permutation(len(candidates))[:most])]


@dataclass(frozen=True)
class Blocks:
    """A micro-batch's blocks. Places count through the micro-batch's sequences laid end to end."""

    tokens: Tensor  # [1, blocks * slots] of this CP rank
    anchors: Tensor  # the place of each of this SP rank's blocks
    starts: Tensor  # and of its document
    positions: Tensor  # of every place, in its document
    rows_at_once: int
    contexts: Sequence[slice]  # the places that each such run of rows sees


def make_blocks(host: HostBatch, drafter: DFlashConfig, most: int) -> tuple[tuple[DraftStep, ...], Blocks]:
    """Returns each slot's targets, and the blocks of up to `most` anchors in each sequence."""
    size = drafter.block_size
    groups = host.groups
    tokens = host.tokens.flatten()
    positions = host.positions.flatten()

    on_cp_rank = _all_anchors(host, most)[groups.cp.rank() :: groups.cp.size()]
    # Blocks with no targets, at the first token, give each SP rank as many as the others, and at least one.
    sp_size = groups.tp.size() if host.sequence_parallel else 1
    fillers = -len(on_cp_rank) % sp_size if len(on_cp_rank) else sp_size
    by_sp_rank = F.pad(on_cp_rank, (fillers, 0)).view(-1, sp_size).T
    anchors = by_sp_rank.flatten()
    own_anchors = by_sp_rank[groups.tp.rank() % sp_size]

    document_starts = own_anchors - positions[own_anchors]
    blocks_at_once = max(1, _ROWS_AT_ONCE // size)
    contexts = []
    for starts, ends in zip(document_starts.split(blocks_at_once), own_anchors.split(blocks_at_once), strict=True):
        contexts.append(slice(int(starts[0]), int(ends[-1])))
    # A block is its anchor's token, and then a mask token in each slot to be drafted.
    block_tokens = F.pad(tokens[anchors, None], (0, size - 1), value=drafter.mask_token_id).view(1, -1)
    blocks = Blocks(
        tokens=host.to_device(block_tokens),
        anchors=host.to_device(own_anchors),
        starts=host.to_device(document_starts),
        positions=host.to_device(positions),
        rows_at_once=blocks_at_once * size,
        contexts=contexts,
    )
    steps = tuple(_slot_step(host, anchors, slot, size) for slot in range(1, size))
    return steps, blocks


def _slot_labels(host: HostBatch, anchors: Tensor, slot: int) -> Tensor:
    """Returns the token that stands `slot` after each anchor, or IGNORE if unsupervised or in another document."""
    labels = host.labels.flatten()
    positions = host.positions.flatten()
    places = (anchors + slot) % len(labels)
    in_same_document = positions[places] == positions[anchors] + slot
    return labels[places - 1].where(in_same_document, IGNORE)


def _all_anchors(host: HostBatch, most: int) -> Tensor:
    """Returns the places of the anchors of all ranks, in order."""
    positions = host.positions.flatten()
    seq = len(positions) // len(host.samples)
    has_target = _slot_labels(host, torch.arange(len(positions)), 1) != IGNORE
    # A document's first token has no context, and is never an anchor when served.
    usable = (positions > 0) & has_target
    chosen = []
    for row, usable_in_row in enumerate(usable.view(-1, seq)):
        candidates = usable_in_row.nonzero()[:, 0]
        chosen.append(row * seq + choose_anchors(candidates, most, host.seed, host.samples[row]))
    return torch.cat(chosen)


def _slot_step(host: HostBatch, anchors: Tensor, slot: int, block_size: int) -> DraftStep:
    """Returns the targets in one slot of all of this CP rank's blocks."""
    labels = _slot_labels(host, anchors, slot).where(anchors > 0, IGNORE)
    supervised = (labels != IGNORE).nonzero()[:, 0]
    # The model predicts the same token from the place before it.
    teacher_places = anchors[supervised] + slot - 1
    batch, seq = host.tokens.shape
    teacher_rows = teacher_places % seq * batch + teacher_places // seq  # in a flattened [seq, batch]
    targets = Targets(
        rows=host.to_device(supervised * block_size + slot),
        labels=host.to_device(labels[supervised]),
        weights=None if host.weights is None else host.to_device(host.weights.flatten()[teacher_places]),
    )
    return DraftStep(None, targets, host.to_device(teacher_rows), host.first_place + anchors[supervised])


def run_blocks(chunk: ModelChunk, states: Mapping[str, Tensor], blocks: Blocks) -> Tensor:
    """Returns the [rows, 1, hidden] output of every slot of this rank's blocks."""
    module = chunk.dflash
    embeddings = chunk.embedding(blocks.tokens, None)
    context = module.context(states)
    if chunk.config.sequence_parallel:
        context = gather_from_sequence_parallel_region(context, group=chunk.tp_group)
    context = gather_from_sequence_parallel_region(context, group=chunk.pg_collection.cp)
    context = context.transpose(0, 1).flatten(0, 1)
    rotation = module.rotation(blocks.positions)

    # A row is one slot of one block. These give each row's anchor, the start of its document, and its own place.
    size = module.drafter.block_size
    anchors = blocks.anchors[:, None].expand(-1, size).flatten()
    starts = blocks.starts[:, None].expand(-1, size).flatten()
    rows = torch.arange(len(anchors), device=anchors.device)
    places = anchors + rows % size

    def bias(reach: Reach, first_row: int, seen: slice) -> Tensor:
        """Returns the mask of one run of rows. Its keys are the context that it sees, and then its own rows."""
        run = slice(first_row, first_row + blocks.rows_at_once)
        context_places = torch.arange(seen.start, seen.stop, device=rows.device)
        sees_context = (context_places >= starts[run, None]) & (context_places < anchors[run, None])
        in_same_block = rows[run, None] // size == rows[run] // size
        visible = torch.cat([sees_context, in_same_block], dim=1)
        del in_same_block
        distance = places[run, None] - torch.cat([context_places, places[run]])
        return reach.bias(visible, distance, context.dtype)

    first_rows = range(0, len(rows), blocks.rows_at_once)
    biases = {}
    for reach in set(module.reaches):
        biases[reach] = [bias(reach, first, seen) for first, seen in zip(first_rows, blocks.contexts, strict=True)]

    def attend(number: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        context_keys, context_values = module.keys_and_values(number, context, rotation)
        runs = zip(
            queries.split(blocks.rows_at_once),
            keys.split(blocks.rows_at_once),
            values.split(blocks.rows_at_once),
            blocks.contexts,
            biases[module.reaches[number]],
            strict=True,
        )
        outputs = []
        for run_queries, run_keys, run_values, seen, mask in runs:
            outputs.append(
                masked_attention(
                    run_queries,
                    torch.cat([context_keys[seen], run_keys]),
                    torch.cat([context_values[seen], run_values]),
                    mask,
                )
            )
        return torch.cat(outputs)

    by_block = embeddings[:, 0].unflatten(0, (-1, size))
    return module(by_block, places - starts, attend).flatten(0, 1)[:, None]
