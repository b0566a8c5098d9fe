"""The scales and amax histories of FP8's delayed recipe, as boxes of global tensors. Other recipes keep no state.

A module's state for one direction is stored as [1 + history, experts, tensors]: its scales, then the history.
Transformer Engine's own form is a pickle for each module, which fits only the layout that wrote it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mcore_qwen35.model.parameters import is_routed_expert
from mcore_qwen35.trainer.step import Trainer
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.checkpoint.writer import Piece
from mcore_qwen35.weights.hf.boxes import Box


class _HeldState(NamedTuple):
    key: str
    global_shape: tuple[int, ...]
    box: Box
    is_first_replica: bool
    state: Any  # Transformer Engine's, with `scale` and `amax_history`
    amax_group: dist.ProcessGroup


def _held_states(trainer: Trainer) -> Iterator[_HeldState]:
    """A module makes its state in its first forward pass."""
    groups = trainer.groups
    for stage in trainer.stages:
        for name, module in stage.named_modules():
            if found := re.fullmatch(r"decoder\.layers\.(\d+)(.*)", name):
                name = f"decoder.layers.{stage.plan.layers[int(found[1])]}{found[2]}"
            if is_routed_expert(name):
                share, shares, replicas = groups.ep.rank(), groups.ep.size(), (groups.expt_tp, groups.expt_dp)
            else:
                share, shares, replicas = 0, 1, (groups.tp, groups.dp_cp)
            meta = getattr(module, "fp8_meta", {})
            for direction in ("scaling_fwd", "scaling_bwd"):
                if hasattr(meta.get(direction), "amax_history"):
                    state = meta[direction]
                    experts = module.num_gemms if is_routed_expert(name) else 1
                    rows, tensors = 1 + len(state.amax_history), len(state.scale) // experts
                    box = Box((0, share * experts, 0), (rows, experts, tensors))
                    is_first = not any(group.rank() for group in replicas)
                    shape = (rows, shares * experts, tensors)
                    yield _HeldState(f"fp8.{name}.{direction}", shape, box, is_first, state, meta["fp8_group"])


def fp8_pieces(trainer: Trainer) -> Iterator[Piece]:
    """Returns this rank's share of the state. All ranks call it."""
    for held in _held_states(trainer):
        # After validation the first row holds each rank's own maxima, which the next step would reduce just so.
        dist.all_reduce(held.state.amax_history[0], dist.ReduceOp.MAX, held.amax_group)
        if held.is_first_replica:
            values = torch.cat([held.state.scale[None], held.state.amax_history])
            yield Piece(held.key, held.global_shape, held.box, values.view(held.box.shape))


def reset_fp8_state(trainer: Trainer) -> None:
    for held in _held_states(trainer):
        held.state.scale.fill_(1)
        held.state.amax_history.zero_()


def load_fp8_state(trainer: Trainer, checkpoint: CheckpointTensors) -> bool:
    """Returns whether the checkpoint had all of it. One with another recipe or history length has none that fits."""
    is_whole = True
    for held in _held_states(trainer):
        if tuple(checkpoint.index.get(held.key, {}).get("shape", ())) != held.global_shape:
            is_whole = False
            continue
        checkpoint.read_into(held.key, held.box, values := torch.empty(held.box.shape))
        held.state.scale.copy_(values[0].flatten())
        held.state.amax_history.copy_(values[1:].flatten(1))
    return is_whole
