"""Trains the DFlash drafter on many blocks of a sequence at once, each as it would be drafted when served.

A block begins at its anchor, and sees itself and its document's context strictly before that. The CP ranks, and with
sequence parallelism the TP ranks, deal the blocks out among them, and each gathers the whole context.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from mcore_qwen35.config.run import Run
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.model.dflash import DFlash, Reach, masked_attention
from mcore_qwen35.model.inputs import IGNORE, Blocks, DraftStep, Inputs, Targets, spans_of

# Neighbouring blocks attend together, to the part of the context that any of them sees. So the masks stay small, and
# little work is masked away.
_ROWS_AT_ONCE = 512
_ANCHOR_STREAM = 2**32 - 1  # apart from those of the data's order


def choose_anchors(candidates: Tensor, most: int, seed: int, sample: int) -> Tensor:
    """Of one sequence. The choice depends on the sequence's position in the run, and on no parallel or batch size."""
    if len(candidates) <= most:
        return candidates
    generator = np.random.RandomState([seed, _ANCHOR_STREAM, *divmod(sample, 2**32)])
    return candidates[np.sort(generator.permutation(len(candidates))[:most])]


def with_blocks(
    inputs: Inputs,
    tokens: Tensor,
    labels: Tensor,
    lengths: Sequence[Sequence[int]],
    first_sample: int,
    run: Run,
    groups: Any,
) -> Inputs:
    """From the host's [batch, seq] tokens and unshifted labels. Slot k of all the blocks is draft step k."""
    assert run.dflash
    sizes, size, seq, device = run.sizes, run.dflash.block_size, tokens.shape[1], inputs.tokens.device
    tokens, labels, positions = tokens.flatten(), labels.flatten(), Documents.of(spans_of(lengths, seq)).positions

    def wanted(anchors: Tensor, slots: Tensor) -> Tensor:
        at = (anchors + slots) % len(labels)
        return labels[at].where(positions[at] == positions[anchors] + slots, IGNORE)

    # A document's first token has no context, and is never an anchor when served.
    usable = (positions > 0) & (wanted(torch.arange(len(labels)), torch.tensor(1)) != IGNORE)
    most, seed = run.config.dflash.num_anchors, run.config.train.seed
    chosen = [
        row * seq + choose_anchors(held.nonzero()[:, 0], most, seed, first_sample + row)
        for row, held in enumerate(usable.view(-1, seq))
    ]
    on_cp_rank = torch.cat(chosen)[groups.cp.rank() :: sizes.cp]
    # Blocks with no targets, at the first token, give each TP rank as many as the others, and at least one.
    ways = sizes.tp if sizes.sequence_parallel else 1
    spare = -len(on_cp_rank) % ways if len(on_cp_rank) else ways
    by_tp_rank = F.pad(on_cp_rank, (spare, 0)).view(-1, ways).T
    anchors, own = by_tp_rank.flatten(), by_tp_rank[groups.tp.rank() % ways]

    def moved(x: Tensor) -> Tensor:
        return x.contiguous().to(device, non_blocking=True)

    def step(slot: int) -> DraftStep:
        targets = wanted(anchors, torch.tensor(slot)).where(anchors > 0, IGNORE)
        blocks = (targets != IGNORE).nonzero()[:, 0]
        before, (batch, length) = anchors[blocks] + slot - 1, (len(inputs.tokens), len(labels) // len(inputs.tokens))
        teacher_rows = before % length * batch + before // length
        return DraftStep(None, Targets(moved(blocks * size + slot), moved(targets[blocks])), moved(teacher_rows))

    starts = own - positions[own]
    count = max(1, _ROWS_AT_ONCE // size)
    contexts = [
        slice(int(first[0]), int(last[-1])) for first, last in zip(starts.split(count), own.split(count), strict=True)
    ]
    read = F.pad(tokens[anchors, None], (0, size - 1), value=run.dflash.mask_token_id).view(1, -1)
    blocks = Blocks(moved(read), moved(own), moved(starts), moved(positions), count * size, contexts)
    return replace(inputs, blocks=blocks, drafts=tuple(map(step, range(1, size))))


def run_blocks(
    drafter: DFlash, states: Mapping[str, Tensor], embeddings: Tensor, blocks: Blocks, splitting: Sequence[Any]
) -> Tensor:
    """[rows, 1, hidden], like `embeddings`. `splitting` are the groups that split the sequence, innermost first."""
    context = drafter.context(states)
    for group in splitting:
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
