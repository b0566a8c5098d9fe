"""A trainer's weights and optimizer state as boxes of global tensors, which is what lets any layout load them.

Megatron's own optimizer checkpoints differ between its optimizers, and the one form that can be resharded gathers
all of the state on every rank.
"""

from collections.abc import Iterable, Iterator

import torch

from mcore_qwen35.compat.fp8_weights import is_quantised
from mcore_qwen35.compat.optimizer_state import MASTER, OwnedState, allocate_state, owned_states
from mcore_qwen35.console import progress_bar
from mcore_qwen35.trainer.checkpoint.fp8_state import fp8_pieces
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.checkpoint.writer import Piece
from mcore_qwen35.weights.hf.boxes import Source
from mcore_qwen35.weights.shards import ShardedParameter


def _state_key(name: str, key: str) -> str:
    return f"optimizer.state.{name}.{key}"


def weight_pieces(trainer: Trainer, frozen: bool) -> Iterator[Piece]:
    """Yields this rank's share of the frozen weights, or else of those that train. FP8 weights are left out."""
    for held in trainer.parameters:
        is_frozen = not held.parameter.requires_grad
        if held.is_first_replica and not is_quantised(held.parameter) and is_frozen == frozen:
            for shard, box, view in held.views(held.parameter):
                yield Piece(shard.key, shard.global_shape, box, view)


def _is_ours_to_save(held: ShardedParameter, state: OwnedState) -> bool:
    if state.instance is None:  # Every replica has all of this state.
        return held.is_first_replica
    # The distributed optimizer has a shard on each replica, and a copy of that in each of its instances.
    return held.is_original and state.instance == 0


def pieces_to_save(trainer: Trainer) -> Iterator[Piece]:
    """Yields this rank's share of the state that trains, with each element on exactly one rank.

    They are views of the live tensors.
    """
    trainer.pipeline.gather_parameters()
    by_parameter = {held.parameter: held for held in trainer.parameters}
    states = []
    for state in owned_states(trainer.optimizer):
        held = by_parameter[state.parameter]
        if _is_ours_to_save(held, state):
            states.append((held, state))
    for held, state in states:
        if is_quantised(held.parameter):  # It is saved as the run without `fp8_param` would hold it.
            for shard, box, view in held.views(state.read()[MASTER].to(held.parameter.dtype), state.start):
                yield Piece(shard.key, shard.global_shape, box, view)
    yield from weight_pieces(trainer, frozen=False)
    if not trainer.optimizer_steps or trainer.run.config.train.no_save_optim:
        return
    yield from fp8_pieces(trainer)
    for held, state in states:
        for name, values in state.read().items():
            for shard, box, view in held.views(values, state.start):
                yield Piece(_state_key(name, shard.key), shard.global_shape, box, view)


def pieces_on_host(pieces: Iterable[Piece], copy: bool) -> list[Piece]:
    """Moves the pieces to the CPU. With `copy`, training may go on while they are written."""
    return [piece._replace(values=piece.values.to("cpu", copy=copy)) for piece in pieces]


@torch.no_grad()
def load_optimizer(trainer: Trainer, source: Source, steps_taken: int) -> None:
    """Reads the master weights and moments from a checkpoint. An optimizer that has taken no step has none."""
    if not steps_taken:
        return
    allocate_state(trainer.optimizer, steps_taken)
    trainer.optimizer_steps = steps_taken
    by_parameter = {held.parameter: held for held in trainer.parameters}
    states = list(owned_states(trainer.optimizer))
    with progress_bar("Loading the optimizer", sum(state.updated.numel() for state in states)) as advance:
        for state in states:
            tensors = state.read()
            for name, values in tensors.items():
                for shard, box, view in by_parameter[state.parameter].views(values, state.start):
                    source.read_into(_state_key(name, shard.key), box, view)
            state.commit(tensors)
            advance(state.updated.numel())
