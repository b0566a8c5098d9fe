"""Makes Python see `cuda` wherever a tensor is on the virtual GPU, and turns its requests for `cuda` into the CPU."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.nested._internal.nested_tensor import NestedTensor, _tensor_symint_registry
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, Allocation, source_line
from mcore_qwen35.planner.virtual_gpu.cuda_runtime import current_device
from mcore_qwen35.planner.virtual_gpu.device_tensors import VirtualGpuError, is_on_device
from mcore_qwen35.planner.virtual_gpu.dispatch import DeviceDispatch

_CPU = torch.device("cpu")
_DEVICE_ARGUMENT = 7  # of `Tensor._make_wrapper_subclass`
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# What these answer for a tensor on the device.
_ANSWERS: dict[Any, Callable[[], Any]] = {
    Tensor.device.__get__: lambda: torch.device("cuda", current_device()),
    Tensor.is_cuda.__get__: lambda: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda: False,  # type: ignore[attr-defined]
    Tensor.get_device: current_device,
}


def _names_the_gpu(device: Any) -> bool | None:
    """Returns True for this rank's GPU, False for the host, and None for no device or the meta device."""
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, current_device()):
        raise VirtualGpuError(f"This rank's GPU is cuda:{current_device()}, and {source_line()} asks for {device}.")
    return {"cuda": True, "cpu": False}.get(device.type)


class PythonView(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.dispatch = DeviceDispatch(self.restored)
        self._special: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: self._cpu,
            Tensor.type_as: self._to,
            Tensor.type: self._type,
            Tensor.numpy: _refusing_the_device(Tensor.numpy),
            Tensor.__array__: _refusing_the_device(Tensor.__array__),
            Tensor.__dlpack__: _refusing_the_device(Tensor.__dlpack__),
            Tensor.pin_memory: _refusing_the_device(Tensor.clone),
            Tensor.tolist: _tolist,
            torch.device: _device,
            torch._C._nn._parse_to: _parse_to,
        }

    def restored(self) -> contextlib.AbstractContextManager[Any]:
        """torch lifts a function mode while it serves a call, but a backward pass or a custom operator runs Python."""
        return contextlib.nullcontext() if self in _get_current_function_mode_stack() else self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        answer = _ANSWERS.get(func)
        if answer and not isinstance(args[0], ShardedTensor) and is_on_device(args[0]):  # That asks its shards.
            return answer()
        special = self._special.get(func)
        if special:
            return special(*args, **kwargs)
        default = torch.utils._device.CURRENT_DEVICE  # `with torch.device(...)` keeps its own mode below ours.
        if not (kwargs or default or func in _FROM_DATA):
            return self._call(func, None, args, kwargs)
        if default and kwargs.get("device") is None and func in torch.utils._device._device_constructors():
            kwargs = kwargs | {"device": default}
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        to_device = _names_the_gpu(kwargs.get("device"))
        if to_device is not None:
            kwargs = kwargs | {"device": _CPU}
        if func in _FROM_DATA:
            return self._from_data(func, to_device, args, kwargs)
        return self._call(func, to_device, args, kwargs)

    def _call(self, func: Any, to_device: bool | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `func`, and meanwhile tells the dispatch mode where its results are wanted."""
        outer = self.dispatch.call
        self.dispatch.call = (to_device, args)
        try:
            return func(*args, **kwargs)
        finally:
            self.dispatch.call = outer

    def _from_data(self, func: Any, to_device: bool | None, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """These build a tensor on the host, and then copy it to the device."""
        if to_device is None and func is Tensor.new_tensor and kwargs.get("device") is None:
            to_device = is_on_device(args[0])
        made = self._call(func, None, args, kwargs)
        if to_device is None or to_device == is_on_device(made):
            return made
        device = "cuda" if to_device else _CPU
        if made is args[0]:
            return self._move(made, device)
        return self._move(made.detach(), device).requires_grad_(made.requires_grad)

    def _cuda(self, tensor: Tensor, device: Any = None, non_blocking: bool = False, **others: Any) -> Tensor:
        if device is None:
            device = "cuda"
        return self._move(tensor, device, None, non_blocking, **others)

    def _cpu(self, tensor: Tensor, **others: Any) -> Tensor:
        return self._move(tensor, _CPU, **others)

    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Brings each of the signatures of `Tensor.to` into the one that begins with a device."""
        if args and isinstance(args[0], Tensor):
            other = args[0]
            device = "cuda" if is_on_device(other) else other.device
            args = (device, other.dtype, *args[1:])
        names_a_device = not isinstance(args[0], torch.dtype | type) if args else "device" in kwargs
        if not names_a_device:
            args = (None, *args)
        return self._move(tensor, *args, **kwargs)

    def _move(
        self,
        tensor: Tensor,
        device: Any,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        **others: Any,
    ) -> Tensor:
        to_device = _names_the_gpu(device)
        if to_device is not None:
            device = _CPU
            copy = copy or to_device != is_on_device(tensor)
        options = {"device": device, "dtype": dtype, "non_blocking": non_blocking, "copy": copy, **others}
        moved = self._call(Tensor.to, to_device, (tensor,), options)
        if isinstance(moved, NestedTensor) and is_on_device(moved._offsets) != is_on_device(moved):
            # torch found the offsets on the CPU like the values, and left them. It knows a shape by their identity.
            ragged_size = _tensor_symint_registry[moved._offsets]
            moved._offsets = self._move(moved._offsets, "cuda" if to_device else _CPU)
            _tensor_symint_registry[moved._offsets] = ragged_size
        return moved

    def _type(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = self._call(Tensor.type, None, (tensor, *args), kwargs)
        if isinstance(answer, str) and is_on_device(tensor):
            return answer.replace("torch.", "torch.cuda.")
        return answer


def _refusing_the_device(method: Callable[..., Any]) -> Callable[..., Any]:
    def on_host_only(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_on_device(tensor):
            raise VirtualGpuError(f"{source_line()} reads a GPU tensor as host memory. Use Tensor.cpu() first.")
        return method(tensor, *args, **kwargs)

    return on_host_only


def _tolist(tensor: Tensor) -> Any:
    if is_on_device(tensor):
        COUNTS.host_wait()
    return tensor.tolist()


def _device(*args: Any, **kwargs: Any) -> torch.device:
    """A bare index means the accelerator, which torch's C++ would look for."""
    if args and isinstance(args[0], int):
        return torch.device("cuda", *args)
    return torch.device(*args, **kwargs)


def _parse_to(*args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
        args = ("cuda", args[0].dtype, *args[1:])
    if args and type(args[0]) is int:
        args = (_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _device(kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)


def _recomputation_metadata(x: Tensor) -> dict[str, Any]:
    """Returns what `torch.utils.checkpoint` compares between a saved tensor and its recomputed one.

    torch's own function reads `device`. For the saved tensor it does so inside an operator, where no mode says `cuda`.
    """
    return {"shape": x.shape, "dtype": x.dtype, "is_on_device": is_on_device(x)}


def show_the_device_to_python() -> None:
    """Switches both modes on for the rest of this thread's life, and in every thread that starts later."""
    view = PythonView()
    run_backward = torch.autograd._engine_run_backward
    make_wrapper: Callable[..., Tensor] = Tensor._make_wrapper_subclass
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def backward_in_view(*args: Any, **kwargs: Any) -> Any:
        with view.restored():
            return run_backward(*args, **kwargs)

    def wrapper_subclass(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        """FP8 tensors and the inputs of Megatron's nodes are made by this call, which no mode sees."""
        if issubclass(args[0], NestedTensor):  # It is wherever its values are.
            stated = args[_DEVICE_ARGUMENT]
            where = _CPU if _names_the_gpu(stated) else stated
            return make_wrapper(*args[:_DEVICE_ARGUMENT], where, *args[_DEVICE_ARGUMENT + 1 :], **kwargs)
        on_device = _names_the_gpu(device)
        kwargs["device"] = _CPU if on_device else device
        made = make_wrapper(*args, **kwargs)
        if on_device:  # A wrapper has a shape and a device, and no memory of its own.
            vars(Tensor.untyped_storage(made))["allocation"] = Allocation(0)
        return made

    def run_in_view(thread: threading.Thread) -> None:
        """Modes belong to a thread, and a save or an image's reading runs on another."""
        thread_view = PythonView()
        with thread_view, thread_view.dispatch:
            run_thread(thread)

    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = _recomputation_metadata
    threading.Thread._bootstrap_inner = run_in_view  # type: ignore[attr-defined]
    vars(torch.autograd).update(_engine_run_backward=backward_in_view)
    Tensor._make_wrapper_subclass = staticmethod(wrapper_subclass)  # type: ignore[method-assign,assignment]
    view.__enter__()
    view.dispatch.__enter__()
