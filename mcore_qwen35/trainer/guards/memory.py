"""What to say when a rank runs out of memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mcore_qwen35.compat.optimizer_state import owned_states
from mcore_qwen35.trainer.runtime.failures.causes import in_units
from mcore_qwen35.trainer.step import Trainer

_PLAN = "`mcore-qwen35 plan` predicts each rank's memory, and searches for a job that fits."
_LESS_STATE = "Spread the model over more ranks, by PP, TP or EP, or train less of it with train.trainable."


def while_building(on_gpu: bool, held: int) -> str:
    return f"It was building the model and its optimizer. {_LESS_STATE} {_PLAN}"


def while_training(trainer: Trainer, on_gpu: bool, held: int) -> str:
    if not on_gpu and trainer.pipeline.device.type == "cuda":
        return (
            "The host holds any offloaded state, and a copy of the rank's share during a save. Give the job all of the "
            "node's memory (Slurm's --mem=0), offload less, or use more nodes."
        )
    parameters, config = [each.parameter for each in trainer.parameters], trainer.run.config
    states = [
        tensor
        for state in owned_states(trainer.optimizer)
        for tensor in (state.updated, *state.adam.state.get(state.updated, {}).values())
    ]
    counted: set[int] = set()
    sizes = {
        name: _new_bytes(tensors, on_gpu, counted)
        for name, tensors in (
            ("weights", parameters),
            ("gradients", [getattr(each, "main_grad", None) for each in parameters]),
            ("optimizer", states),
        )
    }
    rest = max(0, held - sum(sizes.values()))
    shares = ", ".join(
        f"{name} {in_units(size)}" for name, size in (sizes | {"activations and the rest": rest}).items()
    )
    recompute = "set megatron.recompute_granularity: full, " * (config.megatron.get("recompute_granularity") != "full")
    fewer = f" or train.micro_batch_size ({config.train.micro_batch_size})" * (config.train.micro_batch_size > 1)
    return (
        f"Of that: {shares}. For fewer activations, lower data.seq_length ({config.data.seq_length}){fewer}, "
        f"{recompute}or raise TP or CP. For less of the others: {_LESS_STATE[0].lower()}{_LESS_STATE[1:]} {_PLAN}"
    )


def _new_bytes(tensors: Iterable[Tensor | None], on_gpu: bool, counted: set[int]) -> int:
    """Parameters and gradients are views of a few buffers."""
    storages = [x.untyped_storage() for x in tensors if torch.is_tensor(x) and x.is_cuda == on_gpu]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr() not in counted}
    counted.update(sizes)
    return sum(sizes.values())
