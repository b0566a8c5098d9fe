"""Trains the DFlash drafter on many blocks of a sequence at once, each as it would be drafted when served.

A block begins at its anchor, and sees itself and its document's context strictly before that. The CP ranks, and with
sequence parallelism the TP ranks, deal the blocks out among them, and each gathers the whole context.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from mcore_qwen35.model.drafters.dflash.config import DFlashConfig
from mcore_qwen35.model.drafters.dflash.module import Reach, masked_attention
from mcore_qwen35.model.microbatch import IGNORE, DraftStep, HostBatch, Targets

# Neighbouring blocks attend together, to the part of the context that any of them sees. So the masks stay small, and
# little work is masked away.
_ROWS_AT_ONCE = 512
_ANCHOR_STREAM = 2**32 - 1  # apart from those of the data's order


def choose_anchors(candidates: Tensor, most: int, seed: int, sample: int) -> Tensor:
    """Chooses one sequence's anchors by its position in the run, and by no parallel or batch size."""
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
    size, groups, moved = drafter.block_size, host.groups, host.to_device
    tokens, labels, positions = host.tokens.flatten(), host.labels.flatten(), host.positions.flatten()
    seq = len(tokens) // len(host.samples)

    def wanted(anchors: Tensor, slots: Tensor) -> Tensor:
        at = (anchors + slots) % len(labels)
        return labels[at - 1].where(positions[at] == positions[anchors] + slots, IGNORE)

    # A document's first token has no context, and is never an anchor when served.
    usable = (positions > 0) & (wanted(torch.arange(len(labels)), torch.tensor(1)) != IGNORE)
    chosen = [
        row * seq + choose_anchors(held.nonzero()[:, 0], most, host.seed, host.samples[row])
        for row, held in enumerate(usable.view(-1, seq))
    ]
    on_cp_rank = torch.cat(chosen)[groups.cp.rank() :: groups.cp.size()]
    # Blocks with no targets, at the first token, give each TP rank as many as the others, and at least one.
    ways = groups.tp.size() if host.sequence_parallel else 1
    spare = -len(on_cp_rank) % ways if len(on_cp_rank) else ways
    by_tp_rank = F.pad(on_cp_rank, (spare, 0)).view(-1, ways).T
    anchors, own = by_tp_rank.flatten(), by_tp_rank[groups.tp.rank() % ways]

    def step(slot: int) -> DraftStep:
        targets = wanted(anchors, torch.tensor(slot)).where(anchors > 0, IGNORE)
        blocks = (targets != IGNORE).nonzero()[:, 0]
        before, (batch, length) = anchors[blocks] + slot - 1, host.tokens.shape
        teacher_rows = before % length * batch + before // length
        weights = () if host.weights is None else (host.weights.flatten()[before],)
        own = Targets(*map(moved, (blocks * size + slot, targets[blocks], *weights)))
        return DraftStep(None, own, moved(teacher_rows), host.first_place + anchors[blocks])

    starts = own - positions[own]
    count = max(1, _ROWS_AT_ONCE // size)
    contexts = [
        slice(int(first[0]), int(last[-1])) for first, last in zip(starts.split(count), own.split(count), strict=True)
    ]
    read = F.pad(tokens[anchors, None], (0, size - 1), value=drafter.mask_token_id).view(1, -1)
    blocks = Blocks(moved(read), moved(own), moved(starts), moved(positions), count * size, contexts)
    return tuple(map(step, range(1, size))), blocks


def run_blocks(chunk: Any, states: Mapping[str, Tensor], blocks: Blocks) -> Tensor:
    """Returns the [rows, 1, hidden] output of every slot of this rank's blocks."""
    drafter, embeddings = chunk.dflash, chunk.embedding(blocks.tokens, None)
    context = drafter.context(states)
    for group in [chunk.tp_group] * chunk.config.sequence_parallel + [chunk.pg_collection.cp]:
        context = gather_from_sequence_parallel_region(context, group=group)
    context, rotation = context.transpose(0, 1).flatten(0, 1), drafter.rotation(blocks.positions)
    size = drafter.drafter.block_size
    anchors, starts = (x[:, None].expand(-1, size).flatten() for x in (blocks.anchors, blocks.starts))
    rows = torch.arange(len(anchors), device=anchors.device)
    places, pieces = anchors + rows % size, range(0, len(rows), blocks.rows_at_once)

    def bias(reach: Reach, first: int, seen: slice) -> Tensor:
        part, keys = slice(first, first + blocks.rows_at_once), torch.arange(seen.start, seen.stop, device=rows.device)
        in_context = (keys >= starts[part, None]) & (keys < anchors[part, None])
        visible = torch.cat([in_context, rows[part, None] // size == rows[part] // size], dim=1)
        return reach.bias(visible, places[part, None] - torch.cat([keys, places[part]]), context.dtype)

    biases = {
        reach: [bias(reach, *piece) for piece in zip(pieces, blocks.contexts, strict=True)]
        for reach in set(drafter.reaches)
    }

    def attend(number: int, *own: Tensor) -> Tensor:
        earlier_keys, earlier_values = drafter.keys_and_values(number, context, rotation)
        split = (x.split(blocks.rows_at_once) for x in own)
        together = zip(*split, blocks.contexts, biases[drafter.reaches[number]], strict=True)
        return torch.cat(
            [
                masked_attention(
                    queries, torch.cat([earlier_keys[seen], keys]), torch.cat([earlier_values[seen], values]), mask
                )
                for queries, keys, values, seen, mask in together
            ]
        )

    return drafter(embeddings[:, 0], places - starts, attend)[:, None]
