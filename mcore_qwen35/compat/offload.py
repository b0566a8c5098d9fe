"""Megatron's fine-grained offload of activations, for a model that isn't `GPTModel`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from megatron.core.pipeline_parallel import fine_grained_activation_offload as megatrons
from torch import Tensor

Output = TypeVar("Output")
_Interface = megatrons.FineGrainedActivationOffloadingInterface


def begin_chunk(config: Any, pp_rank: int, vp_stage: int | None) -> None:
    """Call it before each forward pass. In the first step Megatron learns their order, and then counts on it."""
    manager = megatrons.PipelineOffloadManager.get_instance()
    if not manager.do_offload:
        return
    if not manager._is_warmup:
        # Megatron would guess where a chunk ends, and takes one with a single layer to end after its first part.
        current = manager._cur_forward_chunk = manager._cached_chunks_forward[manager._cached_chunks_index_forward]
        manager._cached_chunks_index_forward += 1
        manager.pop_forward_chunk = lambda name=None: current if manager.do_offload else None
    known = vars(config) | {
        "pp_rank": pp_rank,
        "vp_size": config.virtual_pipeline_model_parallel_size,
        "vp_stage": vp_stage,
    }
    known |= {name.removeprefix("fine_grained_offloading_"): value for name, value in known.items()}
    begin = _Interface.init_chunk_handler
    begin(**{name: known[name] for name in inspect.signature(begin).parameters if name in known})


def offloaded(config: Any, name: str, function: Callable[..., Output], x: Tensor, *others: Any) -> Output:
    """Calls `function`. If `offload_modules` holds `name`, what it saves waits on the host for the backward pass."""
    if not (config.fine_grained_activation_offloading and name in config.offload_modules):
        return function(x, *others)
    with (group := _Interface(True, x, name)) as x:
        output = function(x, *others)
    return group.group_offload(output)


def forget_order() -> None:
    """Call it where the next step's passes won't be those of the last."""
    _Interface.reset_instance()


@contextlib.contextmanager
def paused(config: Any) -> Iterator[None]:
    """Passes outside a training step run inside this."""
    with contextlib.ExitStack() as resume:
        if config.fine_grained_activation_offloading:
            _Interface.disable_offload()
            resume.callback(_Interface.enable_offload)
        yield
