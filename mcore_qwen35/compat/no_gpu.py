"""Patches that let Megatron, which names CUDA throughout, run without a GPU. A GPU run never applies them."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils

from mcore_qwen35.compat.gloo import allow_uneven_all_gather


class _Immediate:
    """A stream or an event on a device where all work is done by the time its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> "_Immediate":
        return self

    wait = _nothing
    wait_stream = _nothing
    wait_event = _nothing
    record = _nothing
    record_event = _nothing
    synchronize = _nothing


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _original(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function under our patch, so that patching again doesn't wrap it twice."""
    return getattr(function, "unpatched", function)


def _redirected(factory: Callable[..., torch.Tensor], device: torch.device) -> Callable[..., torch.Tensor]:
    """Returns a tensor factory that puts on `device` what is asked for on a GPU."""
    factory = _original(factory)

    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs:
            kwargs.pop("pin_memory", None)
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = device
        return factory(*args, **kwargs)

    _replace(create, unpatched=factory)
    return create


def patch_torch(device: torch.device) -> None:
    """Makes the CUDA calls of torch that Megatron uses act on `device`, the CPU or meta."""
    # Megatron's small functions are wrapped in torch.compile, which on a CPU compiles for a minute to gain nothing.
    torch.compiler.set_stance("force_eager")
    _replace(
        torch.cuda,
        current_device=lambda: device,
        synchronize=lambda *args: None,
        Stream=_Immediate,
        Event=_Immediate,
        current_stream=_Immediate,
        default_stream=_Immediate,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *args: torch.get_rng_state(),
    )
    # `with torch.device(...)` lists the factories when first used, and must list the real ones.
    with torch.device("meta"):
        torch.empty(0)
    # Megatron passes device="cuda" to these. Wrapping them costs far less than a TorchFunctionMode over every call.
    for name in ("zeros", "ones", "empty", "tensor", "arange", "full"):
        setattr(torch, name, _redirected(getattr(torch, name), device))

    _patch_tensor_methods()
    _patch_all_to_all()
    allow_uneven_all_gather()


def _patch_tensor_methods() -> None:
    tensor_type = _original(torch.Tensor.type)

    def type_as_megatron_expects(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimizers recognise dtypes by names such as torch.cuda.FloatTensor."""
        answer = tensor_type(tensor, *args, **kwargs)
        calling_module = sys._getframe(1).f_globals.get("__name__", "")
        if calling_module.startswith("megatron.") and isinstance(answer, str):
            return answer.replace("torch.", "torch.cuda.")
        return answer

    _replace(type_as_megatron_expects, unpatched=tensor_type)
    _replace(
        torch.Tensor,
        type=type_as_megatron_expects,
        cuda=lambda tensor, *args, **kwargs: tensor,
        record_stream=lambda tensor, stream: None,
    )


def _patch_all_to_all() -> None:
    all_to_all = _original(dist.all_to_all_single)

    def all_to_all_with_lists(
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The MoE dispatcher turns split sizes into arrays only when it moves them off a GPU."""
        if torch.is_tensor(output_split_sizes):
            output_split_sizes = output_split_sizes.tolist()
        if torch.is_tensor(input_split_sizes):
            input_split_sizes = input_split_sizes.tolist()
        return all_to_all(output, input, output_split_sizes, input_split_sizes, **kwargs)

    _replace(all_to_all_with_lists, unpatched=all_to_all)
    _replace(dist, all_to_all_single=all_to_all_with_lists)


def patch_megatron() -> None:
    """Replaces the parts of Megatron that need a GPU even after `patch_torch`."""
    # The RNG tracker switches between states of the device's generator, which here is the CPU's.
    _replace(
        megatron_random,
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )
    # The router multiplies with Transformer Engine's CUDA GEMM wherever that is installed.
    _replace(moe_utils, te_general_gemm=None)


def pretend_to_transformer_engine() -> None:
    """Claims that CUDA is available. Transformer Engine builds no module without it, even on the meta device."""
    _replace(torch.cuda, is_available=lambda: True)
    # torch's own optimizers would believe it too, and ask the driver for a stream.
    _replace(torch.accelerator, is_available=lambda: False, current_accelerator=lambda check_available=False: None)
