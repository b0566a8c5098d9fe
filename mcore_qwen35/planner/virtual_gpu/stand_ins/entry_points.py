"""Replaces every compiled function of Transformer Engine, with its stand-in or with an error. Its Python is kept."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import transformer_engine.pytorch

# isort: split
import transformer_engine_torch as tex
from torch import Tensor
from transformer_engine.pytorch.triton import permutation as triton_permutation

from mcore_qwen35.planner.virtual_gpu.counts import source_line
from mcore_qwen35.planner.virtual_gpu.device_tensors import as_kernel
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in
from mcore_qwen35.planner.virtual_gpu.stand_ins import (
    attention,
    fp8,
    gemm,
    multi_tensor,
    older_bindings,
    permutation,
    pointwise,
    router,
)
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import NoStandInError
from mcore_qwen35.planner.virtual_gpu.stand_ins.userbuffers import CommOverlap, CommOverlapHelper

# These run on the host, and need no driver.
_KEPT = (
    "get_cudnn_version",
    "ubuf_built_with_mpi",
    "nvte_built_with_cublasmp",
    "get_grouped_gemm_setup_workspace_size",
)
# These only ask the driver something.
_QUERIES: dict[str, Callable[..., Any]] = {
    "get_cublasLt_version": lambda: 130400,  # the first with a grouped GEMM on Hopper
    "get_num_cublas_streams": lambda: 4,
    "device_supports_multicast": lambda device_id=-1: True,
    "get_stream_priority_range": lambda device_id=-1: (0, -5),
}
_COMPILED = {name: value for name, value in vars(tex).items() if inspect.isbuiltin(value) and name not in _KEPT}
_TRITON = {
    name: value
    for name, value in inspect.getmembers(triton_permutation, inspect.isfunction)
    if value.__module__ == triton_permutation.__name__
}
ORIGINALS = _COMPILED | _TRITON
STAND_INS = {
    name: value
    for module in (attention, fp8, gemm, multi_tensor, permutation, pointwise, router)
    for name, value in vars(module).items()
    if name in ORIGINALS
}


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """A compiled function has no signature but the first line of its docstring."""
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    return re.findall(r"[( ](\w+): ", (function.__doc__ or "").partition("\n")[0])


def _takes_the_same_arguments(stand_in: Callable[..., Any], original: Callable[..., Any]) -> bool:
    """pybind11 numbers the arguments that a binding doesn't name."""
    ours = parameters_of(stand_in)
    theirs = parameters_of(original)
    if len(ours) != len(theirs):
        return False
    return all(name in (ours[index], f"arg{index}") for index, name in enumerate(theirs))


def _stand_in_for(name: str) -> Callable[..., Any] | None:
    """Returns the one that takes the arguments of the installed release's function, if there is one."""
    for candidate in (STAND_INS.get(name), vars(older_bindings).get(name)):
        if candidate and _takes_the_same_arguments(candidate, ORIGINALS[name]):
            return candidate
    return None


def _buffers_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among `values`, and for each FP8 tensor the buffers that hold it."""
    found = []
    for value in values:
        if fp8.is_fp8(value):
            found += tensors_in((value._data, value._transpose, value._scale_inv))
        elif isinstance(value, list | tuple):
            found += _buffers_in(value)
        elif hasattr(value, "tensor_offsets"):  # a GroupedTensor
            found.append(value.rowwise_data)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _replacement(name: str) -> Callable[..., Any]:
    def absent(*args: Any, **kwargs: Any) -> None:
        message = f"The virtual GPU has no stand-in for Transformer Engine's {name}, at {source_line()}."
        if name in STAND_INS:
            message += f" It has one for release 2.20, and {transformer_engine.__version__} takes other arguments."
        raise NoStandInError(message)

    if name in _QUERIES:
        return _QUERIES[name]
    stand_in = _stand_in_for(name)
    if stand_in is None:
        return absent
    if name == "get_fused_attn_backend":  # It launches nothing.
        return stand_in
    return as_kernel(name, stand_in, _buffers_in)


def replace_entry_points() -> None:
    """Transformer Engine copies some of the functions into its own modules, so they are found by identity."""
    replacements = {id(original): _replacement(name) for name, original in ORIGINALS.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine") and module:
            for key, value in list(vars(module).items()):
                if id(value) in replacements:
                    vars(module)[key] = replacements[id(value)]
    vars(tex).update(CommOverlapHelper=CommOverlapHelper, CommOverlap=CommOverlap, CommOverlapP2P=CommOverlap)
    # It makes tensors from bare addresses, so that the graphs' pool may reuse their memory. There is no such pool here.
    vars(sys.modules["transformer_engine.pytorch.graph"]).update(make_weak_ref=lambda tensors: tensors)
