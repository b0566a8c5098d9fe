"""Sees each of torch's operators as a GPU would: it checks where the operands are, places the results, and counts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from mcore_qwen35.planner.virtual_gpu import lone_rank, nccl
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, source_line
from mcore_qwen35.planner.virtual_gpu.cuda_runtime import with_device_generator
from mcore_qwen35.planner.virtual_gpu.device_tensors import (
    DEVICE,
    VirtualGpuError,
    capture,
    inside_the_device,
    is_on_device,
    put_on_device,
)
from mcore_qwen35.planner.virtual_gpu.flops import flops_of
from mcore_qwen35.planner.virtual_gpu.hollow import METADATA_ONLY, run_hollow, tensors_in
from mcore_qwen35.planner.virtual_gpu.stand_ins.aten import GPU_ONLY

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Beside the pointwise operators, these take a host tensor of no dimensions as a number.
_TAKE_HOST_SCALARS = {"fill", "fill_", "masked_fill", "masked_fill_", "floor_divide", "floor_divide_", *_INDEXING}
# Their result's value or shape is needed on the host.
_WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
}
_GATHERS = {"embedding", "index_select", "index", "gather"}
_SCATTERS = {"index_add_", "index_put_", "index_copy_"}
_GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.mm.out)
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Operator(NamedTuple):
    """What is worked out once about each of torch's operators."""

    name: str
    is_view: bool
    launches: bool
    may_wait: bool
    takes_host_scalars: bool
    is_random: bool
    is_composite: bool
    python_body: Callable[..., Any] | None  # of a `torch.library.custom_op`


@functools.cache
def _describe(func: Any) -> _Operator:
    name = func.overloadpacket.__name__
    is_free = func.is_view or torch.Tag.inplace_view in func.tags or name in _ALLOCATING | METADATA_ONLY
    custom = OPDEFS.get(func.name())
    return _Operator(
        name,
        is_view=func.is_view and not func._can_decompose(),
        launches=not is_free and name != "_local_scalar_dense",
        may_wait=name in _WAITING | _INDEXING | {"_to_copy", "copy_", "repeat_interleave"},
        takes_host_scalars=torch.Tag.pointwise in func.tags or name in _TAKE_HOST_SCALARS or "_foreach_" in name,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        is_composite=func.namespace == "aten" and func._can_decompose(),
        python_body=custom._init_fn if custom else None,
    )


class DeviceDispatch(TorchDispatchMode):
    def __init__(self, seen_by_python: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._seen_by_python = seen_by_python
        # The Python call in progress: whether it asks for the device (None if it names no place), and its arguments.
        self.call: tuple[bool | None, tuple[Any, ...]] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against it costs time in every operator.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass, such as an FP8 tensor, turns it into operators on plain tensors.
        operator = _describe(func)
        if operator.python_body:
            with self, self._seen_by_python():
                return operator.python_body(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if operator.is_composite:  # These arrive whole under inference_mode.
                with self:
                    return func.decompose(*args, **kwargs)
            if operator.is_view:
                return func(*args, **kwargs)
            if func.namespace == "c10d":
                nccl.check_collective(operator.name, args)
                if not DEVICE.has_values:
                    return lone_rank.answer(func, args)
                capture(functools.partial(_run_and_wait, func), args, kwargs, None)
                return func(*nccl.for_gloo(operator.name, args), **kwargs)
            return self._run(func, operator, args, kwargs)

    def _run(self, func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
        on_device = list(map(is_on_device, operands))
        reads_device = any(on_device)
        writes_device = self._result_is_on_device(operator, on_device)
        if not (reads_device or writes_device):
            if DEVICE.has_values:
                return func(*args, **kwargs)
            return run_hollow(func, args, kwargs, operands, on_device=False)
        if reads_device and not all(on_device):
            _check_mixed(func, operator, args, kwargs, operands)
        if kwargs.get("generator") is not None:
            raise VirtualGpuError(f"{func} on the device was given a host generator, at {source_line()}.")
        if operator.may_wait and _makes_host_wait(operator, args, kwargs, on_device, writes_device):
            COUNTS.host_wait()
        result = _compute(func, operator, args, kwargs, operands)
        outputs = [result] if isinstance(result, Tensor) else tensors_in((result,))
        if writes_device:
            put_on_device(outputs)
            is_uninitialized = DEVICE.has_values and operator.name in _ALLOCATING
            if is_uninitialized and result.is_floating_point() and result.itemsize > 1:
                result.fill_(torch.nan)  # A GPU's allocator hands out whatever the memory last held.
        if operator.launches:
            COUNTS.launch(operator.name, _touched(operator.name, operands, outputs), flops_of(operator.name, args))
            capture(GPU_ONLY.get(func, func), args, kwargs, result)
        return result

    def _result_is_on_device(self, operator: _Operator, on_device: list[bool]) -> bool:
        """`on_device` says of each operand whether it is on the device."""
        if operator.name == "copy_":
            return on_device[0]
        asks_for_device, python_args = self.call or (None, ())
        if asks_for_device is not None:
            return asks_for_device
        if on_device:
            return any(on_device)
        # C++ asks for a new tensor on the CPU wherever it means the device of the operands that it was called with.
        if self.call:
            return any(map(is_on_device, tensors_in(python_args)))
        is_in_backward_pass: bool = torch._C._current_graph_task_id() != -1
        return is_in_backward_pass


def _run_and_wait(collective: Any, *args: Any, **kwargs: Any) -> None:
    result = collective(*args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()


def _touched(name: str, operands: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Returns tensors with as many bytes as the operator reads and writes.

    A gather or a scatter touches only as much of its table as it copies, so an alias of the copied rows stands for it.
    """
    if name in _GATHERS:
        return [outputs[0].detach(), *operands[1:], *outputs]
    if name in _SCATTERS:
        return [*operands[1:], operands[-1].detach()]
    return operands + outputs


def _compute(func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
    if operator.name == "topk" and DEVICE.forced_routing:
        forced = DEVICE.forced_routing(*args)
        if forced:
            return forced
    if not DEVICE.has_values:
        if func not in GPU_ONLY:
            return run_hollow(func, args, kwargs, operands, on_device=True)
        with inside_the_device():
            return GPU_ONLY[func](*args, **kwargs)
    if func in _GEMMS and args[0].dtype == args[1].dtype == torch.bfloat16:
        return _bf16_gemm(*args, **kwargs)
    kernel = GPU_ONLY.get(func, func)
    if operator.is_random:
        return with_device_generator(kernel, args, kwargs)
    return kernel(*args, **kwargs)


def _bf16_gemm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """A GPU sums in fp32 and rounds once. So does torch's CPU kernel, but on most CPUs a hundred times more slowly."""
    result = left.float() @ right.float()
    if out is None:
        return result.bfloat16()
    return out.resize_(result.shape).copy_(result)


def _check_mixed(func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> None:
    """Raises unless a GPU would take this mix of operands on the device and on the host."""
    if operator.name in ("copy_", "_foreach_copy_"):
        return
    if operator.name in _INDEXING:
        operands = tensors_in((args[0], *args[2:]))  # torch moves the indices by itself.
    on_host = [tensor for tensor in operands if not is_on_device(tensor)]
    is_in_place = func._schema.is_mutable or operator.name in _INDEXING
    writes_to_host = is_in_place and not is_on_device(kwargs.get("out", operands[0]))
    if writes_to_host or not operator.takes_host_scalars or any(tensor.dim() for tensor in on_host):
        raise VirtualGpuError(
            f"Expected all tensors to be on the same device, but {func} got some on the GPU and some on the host, "
            f"at {source_line()}."
        )


def _makes_host_wait(
    operator: _Operator, args: Any, kwargs: dict[str, Any], on_device: list[bool], to_device: bool
) -> bool:
    if operator.name == "_to_copy":
        return on_device[0] != to_device and not kwargs.get("non_blocking")
    if operator.name == "copy_":
        crosses_the_bus = len(on_device) == 2 and on_device[0] != on_device[1]
        non_blocking = any(args[2:])
        return crosses_the_bus and not non_blocking
    if operator.name in _INDEXING:
        indices = tensors_in(args[1])
        is_masked_fill = operator.name != "index" and len(indices) == 1 and args[2].dim() == 0
        by_mask = any(index.dtype == torch.bool for index in indices) and not is_masked_fill
        return by_mask or not all(map(is_on_device, indices))
    if operator.name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return True
