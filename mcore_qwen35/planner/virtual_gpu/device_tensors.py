"""Marks CPU tensors as the virtual GPU's. The mark is on the storage, so views and `.data` follow it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import _disable_current_modes

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, Allocation, source_line
from mcore_qwen35.planner.virtual_gpu.flops import flops_of
from mcore_qwen35.planner.virtual_gpu.hollow import ShapesOnly, tensors_in


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    if type(tensor) is NestedTensor:
        tensor = tensor._values
    return Tensor.untyped_storage(tensor)  # An FP8 tensor overrides it, to make up a new storage for each caller.


class Launch(NamedTuple):
    """One call that a CUDA graph has captured, and the tensors that a replay writes its results to."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]


@dataclass
class Device:
    has_values: bool = True  # Without them, its floats are hollow.
    # If it is set, it is asked for the result of each `topk`, and returns None to leave that as it is.
    forced_routing: Callable[..., tuple[Tensor, Tensor] | None] | None = None
    capture: list[Launch] | None = None  # the launches of the graph that is being captured


DEVICE = Device()


class VirtualGpuError(RuntimeError):
    """A GPU would raise an error here, or compute from the wrong memory."""


def allocation_of(tensor: Tensor) -> Allocation | None:
    return vars(_storage_of(tensor)).get("allocation")


def is_on_device(tensor: Tensor) -> bool:
    return "allocation" in vars(_storage_of(tensor))


def put_on_device(tensors: Iterable[Tensor]) -> None:
    """Marks the tensors' storages as device memory, and counts those that were not marked before."""
    for tensor in tensors:
        storage = _storage_of(tensor)
        if "allocation" not in vars(storage) and not tensor.is_meta:
            vars(storage)["allocation"] = Allocation(storage.nbytes())


@contextlib.contextmanager
def inside_the_device() -> Iterator[None]:
    """In this block tensors look like the CPU tensors that they are, and nothing is checked or counted."""
    if DEVICE.has_values:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    else:
        with torch._C.DisableTorchFunction(), _disable_current_modes(), ShapesOnly():
            yield


@contextlib.contextmanager
def on_indices() -> Iterator[None]:
    """Indices of any size are computed in this block, even on the hollow GPU."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _as_captured(value: Any) -> Any:
    """A graph keeps the addresses of the device's tensors, and the values of the host's."""
    if isinstance(value, Tensor):
        return value.data if is_on_device(value) else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_as_captured, value))
    return value


def capture(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Adds a launch that has just run to the graph that is being captured, if there is one."""
    if DEVICE.capture is not None:
        with inside_the_device():
            captured_kwargs = {name: _as_captured(value) for name, value in kwargs.items()}
            captured_args = _as_captured(args)
            outputs = _as_captured(tensors_in([result]))
            DEVICE.capture.append(Launch(function, captured_args, captured_kwargs, outputs))


def as_kernel(name: str, function: Callable[..., Any], unpack: Callable[..., list[Tensor]] = tensors_in) -> Any:
    """Returns `function` as one launch: every tensor that it takes must be on the device, and its results are.

    Args:
        name: The kernel's name in the counts, which also selects its formula for FLOPs.
        function: Computes the kernel's results with CPU tensors.
        unpack: Returns the plain tensors among a sequence of arguments or results.
    """
    parameter_names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        with inside_the_device(), torch.no_grad():
            inputs = unpack((*args, *kwargs.values()))
            # An empty tensor has no memory to read, and upstream passes such ones for absent arguments.
            if any(tensor.numel() and not is_on_device(tensor) for tensor in inputs):
                raise VirtualGpuError(f"The kernel {name} was given a tensor on the host, at {source_line()}.")
            result = function(*args, **kwargs)
            outputs = unpack((result,))
            put_on_device(outputs)
            # cuBLAS is lent tens of megabytes as scratch space, which says nothing of what it reads.
            workspace = dict(zip(parameter_names, args, strict=False)).get("workspace")
            workspace_ids = set(map(id, tensors_in([workspace])))
            touched = [tensor for tensor in inputs + outputs if id(tensor) not in workspace_ids]
            COUNTS.launch(name, touched, flops_of(name, args))
        capture(function, args, kwargs, result)
        return result

    return launch


def count_resized_storages() -> None:
    """Megatron frees a tensor that is still referred to by resizing its storage, which no mode sees."""
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if "allocation" in vars(storage):
            del vars(storage)["allocation"]  # first, so that the peak never holds both sizes
            vars(storage)["allocation"] = Allocation(size)
        if not storage.resizable():  # A hollow one is mapped, and stays so.
            return storage
        return resize(storage, size)

    torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign,assignment]
