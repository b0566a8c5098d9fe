"""The scales and amax histories of FP8's delayed recipe, as boxes of global tensors. Other recipes keep no state.

A module's state for one direction is stored as [1 + history, experts, tensors]: its scales, then the history.
Transformer Engine's own form is a pickle for each module, which fits only the layout that wrote it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from mcore_qwen35.model.parameters import is_routed_expert
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.step.trainer import Trainer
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
    for stage in trainer.stages:
        for name, module in stage.named_modules():
            meta = getattr(module, "fp8_meta", {})
            for direction in ("scaling_fwd", "scaling_bwd"):
                if hasattr(meta.get(direction), "amax_history"):
                    yield _held_state(_global_name(name, stage), module, direction, trainer.groups)


def _global_name(name: str, stage: ModelChunk) -> str:
    """A stage numbers its layers from 0."""
    found = re.fullmatch(r"decoder\.layers\.(\d+)(.*)", name)
    if not found:
        return name
    local_number, rest = found.groups()
    return f"decoder.layers.{stage.plan.layers[int(local_number)]}{rest}"


def _held_state(name: str, module: Any, direction: str, groups: ProcessGroupCollection) -> _HeldState:
    state = module.fp8_meta[direction]
    if is_routed_expert(name):
        local_experts = module.num_gemms
        first_expert = groups.ep.rank() * local_experts
        all_experts = groups.ep.size() * local_experts
        replica_groups = (groups.expt_tp, groups.expt_dp)
    else:
        local_experts = 1
        first_expert = 0
        all_experts = 1
        replica_groups = (groups.tp, groups.dp_cp)
    rows = 1 + len(state.amax_history)
    tensors = len(state.scale) // local_experts
    return _HeldState(
        key=f"fp8.{name}.{direction}",
        global_shape=(rows, all_experts, tensors),
        box=Box((0, first_expert, 0), (rows, local_experts, tensors)),
        is_first_replica=all(group.rank() == 0 for group in replica_groups),
        state=state,
        amax_group=module.fp8_meta["fp8_group"],
    )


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
        saved_shape = checkpoint.index.get(held.key, {}).get("shape", ())
        if tuple(saved_shape) != held.global_shape:
            is_whole = False
            continue
        values = torch.empty(held.box.shape)
        checkpoint.read_into(held.key, held.box, values)
        held.state.scale.copy_(values[0].flatten())
        held.state.amax_history.copy_(values[1:].flatten(1))
    return is_whole
