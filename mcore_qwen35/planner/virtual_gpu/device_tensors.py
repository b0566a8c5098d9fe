"""Marks CPU tensors as the virtual GPU's. The mark is on the storage, so views and `.data` follow it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, Allocation, source_line
from mcore_qwen35.planner.virtual_gpu.flops import flops_of
from mcore_qwen35.planner.virtual_gpu.hollow import ShapesOnly, tensors_in

_storage_of = Tensor.untyped_storage  # An FP8 tensor overrides it, to make up a new storage for each caller.


class Launch(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]


@dataclass
class Device:
    has_values: bool = True  # Without them, its floats are hollow.
    # If it is set, it is asked for the result of each `topk`, and returns None to leave that as it is.
    forced_routing: Callable[..., tuple[Tensor, Tensor] | None] | None = None
    capture: list[Launch] | None = None  # of the graph that is being captured


DEVICE = Device()


class VirtualGpuError(RuntimeError):
    """A GPU would raise an error here, or compute from the wrong memory."""


def allocation_of(tensor: Tensor) -> Allocation | None:
    return vars(_storage_of(tensor)).get("allocation")


def is_on_device(tensor: Tensor) -> bool:
    return "allocation" in vars(_storage_of(tensor))


def put_on_device(tensors: Iterable[Tensor]) -> None:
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


def _as_captured(value: Any) -> Any:
    """A graph keeps the addresses of the device's tensors, and the values of the host's."""
    if isinstance(value, Tensor):
        return value.data if is_on_device(value) else value.detach().clone()
    return type(value)(map(_as_captured, value)) if type(value) in (list, tuple) else value


def capture(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Adds a launch that has just run to the graph that is being captured, if there is one."""
    if DEVICE.capture is not None:
        with inside_the_device():
            named = {name: _as_captured(value) for name, value in kwargs.items()}
            DEVICE.capture.append(Launch(function, _as_captured(args), named, _as_captured(tensors_in([result]))))


def as_kernel(name: str, function: Callable[..., Any], unpack: Callable[..., list[Tensor]] = tensors_in) -> Any:
    """Returns `function` as one launch: every tensor that it takes must be on the device, and its results are."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        with inside_the_device(), torch.no_grad():
            given = unpack((*args, *kwargs.values()))
            # An empty tensor has no memory to read, and upstream passes such ones for absent arguments.
            if any(tensor.numel() and not is_on_device(tensor) for tensor in given):
                raise VirtualGpuError(f"The kernel {name} was given a tensor on the host, at {source_line()}.")
            result = function(*args, **kwargs)
            put_on_device(made := unpack((result,)))
            # cuBLAS is lent tens of megabytes as scratch space, which says nothing of what it reads.
            scratch = set(map(id, tensors_in([dict(zip(names, args, strict=False)).get("workspace")])))
            COUNTS.launch(name, [tensor for tensor in given + made if id(tensor) not in scratch], flops_of(name, args))
        capture(function, args, kwargs, result)
        return result

    return launch


def count_resized_storages() -> None:
    """Megatron frees a tensor that is still referred to by resizing its storage, which no mode sees."""
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if vars(storage).pop("allocation", None) is not None:
            vars(storage)["allocation"] = Allocation(size)
        return resize(storage, size) if storage.resizable() else storage  # A hollow one is mapped, and stays so.

    torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign,assignment]
