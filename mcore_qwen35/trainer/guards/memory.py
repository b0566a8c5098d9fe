"""What to say when a rank runs out of memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mcore_qwen35.compat.optimizer_state import owned_states
from mcore_qwen35.trainer.runtime.failures.causes import in_units
from mcore_qwen35.trainer.step.trainer import Trainer

_PLAN = "`mcore-qwen35 plan` predicts each rank's memory, and searches for a job that fits."
_SPREAD = "the model over more ranks, by PP, TP or EP, or train less of it with train.trainable."


def while_building(on_gpu: bool, held: int) -> str:
    return f"It was building the model and its optimizer. Spread {_SPREAD} {_PLAN}"


def while_training(trainer: Trainer, on_gpu: bool, held: int) -> str:
    """Says what the `held` bytes of the GPU's memory, or the host's, are for, and which settings would need fewer."""
    if not on_gpu and trainer.pipeline.device.type == "cuda":
        return (
            "The host holds any offloaded state, and a copy of the rank's share during a save. Give the job all of the "
            "node's memory (Slurm's --mem=0), offload less, or use more nodes."
        )
    sizes = _bytes_of_state(trainer, on_gpu)
    sizes["activations and the rest"] = max(0, held - sum(sizes.values()))
    shares = ", ".join(f"{name} {in_units(size)}" for name, size in sizes.items())

    config = trainer.run.config
    remedies = f"lower data.seq_length ({config.data.seq_length})"
    if config.train.micro_batch_size > 1:
        remedies += f" or train.micro_batch_size ({config.train.micro_batch_size})"
    if config.megatron.get("recompute_granularity") != "full":
        remedies += ", set megatron.recompute_granularity: full"
    return (
        f"Of that: {shares}. For fewer activations, {remedies}, or raise TP or CP. "
        f"For less of the others: spread {_SPREAD} {_PLAN}"
    )


def _bytes_of_state(trainer: Trainer, on_gpu: bool) -> dict[str, int]:
    weights = [held.parameter for held in trainer.parameters]
    gradients = [getattr(weight, "main_grad", None) for weight in weights]
    optimizer_state = []
    for state in owned_states(trainer.optimizer):
        optimizer_state.append(state.updated)
        optimizer_state.extend(state.adam.state.get(state.updated, {}).values())
    counted: set[int] = set()
    return {
        "weights": _new_bytes(weights, on_gpu, counted),
        "gradients": _new_bytes(gradients, on_gpu, counted),
        "optimizer": _new_bytes(optimizer_state, on_gpu, counted),
    }


def _new_bytes(tensors: Iterable[Tensor | None], on_gpu: bool, counted: set[int]) -> int:
    """Returns the bytes of the storages that are not in `counted`, and adds them to it. Many tensors share one."""
    total = 0
    for tensor in tensors:
        if not torch.is_tensor(tensor) or tensor.is_cuda != on_gpu:
            continue
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted.add(storage.data_ptr())
            total += storage.nbytes()
    return total
