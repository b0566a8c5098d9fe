"""Runs Triton's kernels in its interpreter, or compiles them for a card without running them."""

import dataclasses
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mcore_qwen35.planner.virtual_gpu.cuda_runtime import Card, current_device
from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, as_kernel


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """The body of a Triton kernel on the hollow GPU, where its outputs need no values."""


def _replace_driver(card: Card) -> None:
    """Libraries choose their kernels by what the driver reports. The autotuner tries only a kernel's first config."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, driver

    properties = {
        "multiprocessor_count": card.multi_processor_count,
        "max_shared_mem": card.shared_memory_per_block_optin,
        "warpSize": 32,
    }
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * card.major + card.minor, 32),
            get_current_device=current_device,
            get_current_stream=lambda device: 0,
            # Triton 3.6 times the configurations even when only one is left.
            get_benchmarker=lambda: lambda launch, quantiles: [0.0] * len(quantiles),
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:1]


def compile_kernels(card: Card, compiled: Callable[[Any], None]) -> None:
    """From now on a launch hands its compiled kernel to `compiled`, and leaves its outputs unwritten."""
    from triton.runtime.jit import JITFunction

    _replace_driver(card)
    run = JITFunction.run

    def compile_only(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        compiled_kernel = run(kernel, *args, warmup=True, **kwargs)
        return compiled(compiled_kernel)

    JITFunction.run = compile_only


def interpret_kernels(card: Card) -> None:
    """Call it before any kernel is defined, which Triton's own import does."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends.nvidia.compiler import CUDAOptions
    from triton.runtime import interpreter

    _replace_driver(card)
    run = interpreter.InterpretedFunction.run
    rewrite = interpreter.InterpretedFunction.rewrite

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        body = run if DEVICE.has_values else do_nothing
        counted = as_kernel(kernel.__name__, body)
        with np.errstate(all="ignore"):  # Kernels compute in lanes that they then mask.
            return counted(kernel, *args, **kwargs)

    def with_loop_indices(kernel: Any) -> Any:
        kernel.fn.__globals__["range"] = _range
        return rewrite(kernel)

    interpreter.InterpretedFunction.run = launch
    interpreter.InterpretedFunction.rewrite = with_loop_indices
    # The interpreter's `dot` is in fp32 whichever precision a kernel names, but it accepts fewer than the compiler.
    builder = interpreter.interpreter_builder
    precisions = CUDAOptions.allowed_dot_input_precisions
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=precisions)
    _compute_in_bfloat16(interpreter)
    _index_with_one_element(interpreter)


def _index_with_one_element(interpreter: Any) -> None:
    """Triton 3.6 calls `int` on an array of one element for a loop's bound, which NumPy refuses from 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor_class: type, scope: Any) -> None:
        patch_tensor(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda tensor: int(tensor.handle.data.squeeze()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


class _LoopIndex(int):
    """A compiled kernel's loop index is a tensor, which can be cast. The interpreter's is a Python int."""

    def to(self, dtype: Any) -> int:
        return int(self)


def _range(*bounds: Any) -> list[_LoopIndex]:
    return [_LoopIndex(index) for index in range(*bounds)]


def _compute_in_bfloat16(interpreter: Any) -> None:
    """The interpreter keeps bf16 as 16-bit integers, computes with them as integers, and truncates when it casts."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    handle = interpreter.TensorHandle

    def is_bfloat16(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar == tl.bfloat16

    def upcast(value: Any) -> Any:
        if not is_bfloat16(value):
            return value
        bits = value.data.astype(np.uint32) << 16
        return handle(bits.view(np.float32), tl.float32)

    def rounded(value: Any) -> Any:
        in_bfloat16 = torch.tensor(np.ascontiguousarray(value.data), dtype=torch.float32).bfloat16()
        bits = in_bfloat16.view(torch.uint16).numpy()
        return handle(bits.reshape(value.data.shape), tl.bfloat16)

    def in_float32(method: Callable[..., Any], keeps_type: bool) -> Callable[..., Any]:
        def compute(self: Any, *operands: Any) -> Any:
            result = method(self, *map(upcast, operands))
            returns_bfloat16 = keeps_type and any(map(is_bfloat16, operands)) and result.data.dtype != bool
            return rounded(result) if returns_bfloat16 else result

        return compute

    cast = builder.cast_impl

    def rounding_cast(self: Any, value: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return rounded(upcast(value))
        return cast(self, upcast(value), dtype)

    builder.cast_impl = rounding_cast
    builder.create_dot = in_float32(builder.create_dot, keeps_type=False)
    builder.get_bf16 = lambda self, number: rounded(self.get_fp32(number))
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(builder, name, in_float32(getattr(builder, name), keeps_type=True))
