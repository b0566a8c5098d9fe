"""Megatron's fine-grained offload of activations, for a model that isn't `GPTModel`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from megatron.core.pipeline_parallel import fine_grained_activation_offload as megatron_offload
from megatron.core.transformer import TransformerConfig
from torch import Tensor

Output = TypeVar("Output")
_Interface = megatron_offload.FineGrainedActivationOffloadingInterface


def begin_chunk(config: TransformerConfig, pp_rank: int, vp_stage: int | None) -> None:
    """Starts a chunk's forward pass. In the first step Megatron records the passes' order, and then counts on it."""
    manager = megatron_offload.PipelineOffloadManager.get_instance()
    if not manager.do_offload:
        return
    if not manager._is_warmup:
        # Megatron would guess where a chunk ends, and takes one with a single layer to end after its first part.
        current = manager._cached_chunks_forward[manager._cached_chunks_index_forward]
        manager._cur_forward_chunk = current
        manager._cached_chunks_index_forward += 1
        manager.pop_forward_chunk = lambda name=None: current if manager.do_offload else None

    # The handler's parameters differ between releases. Most are fields of the config, with or without a prefix.
    known = vars(config) | {
        "pp_rank": pp_rank,
        "vp_size": config.virtual_pipeline_model_parallel_size,
        "vp_stage": vp_stage,
    }
    known |= {name.removeprefix("fine_grained_offloading_"): value for name, value in known.items()}
    parameters = inspect.signature(_Interface.init_chunk_handler).parameters
    arguments = {name: known[name] for name in parameters if name in known}
    _Interface.init_chunk_handler(**arguments)


def offloaded(config: TransformerConfig, name: str, function: Callable[..., Output], x: Tensor, *others: Any) -> Output:
    """Returns `function(x, *others)`. If `offload_modules` holds `name`, the tensors that it saves go to the host."""
    if not (config.fine_grained_activation_offloading and name in config.offload_modules):
        return function(x, *others)
    group = _Interface(True, x, name)
    with group as x:
        output = function(x, *others)
    return group.group_offload(output)


def forget_order() -> None:
    """Drops the recorded order of passes. Call it where the next step's passes won't be those of the last."""
    _Interface.reset_instance()


@contextlib.contextmanager
def paused(config: TransformerConfig) -> Iterator[None]:
    """Turns the offload off, for passes outside a training step."""
    if not config.fine_grained_activation_offloading:
        yield
        return
    _Interface.disable_offload()
    try:
        yield
    finally:
        _Interface.enable_offload()
