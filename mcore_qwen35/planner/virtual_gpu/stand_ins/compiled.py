"""Stands in for `torch.compile` on Megatron's pointwise functions, which become one kernel in each direction."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.cuda_runtime import with_device_generator
from mcore_qwen35.planner.virtual_gpu.device_tensors import as_kernel, capture, inside_the_device, put_on_device
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in

_POINTWISE = ("megatron.core.fusions.fused_bias_", "megatron.core.transformer.attention")


def _replaced(value: Any, tensors: dict[int, Tensor]) -> Any:
    """Returns `value` with each tensor in it replaced by the one that `tensors` has under its id."""
    if type(value) is tuple:
        return tuple(_replaced(part, tensors) for part in value)
    return tensors.get(id(value), value)


class _Compiled(torch.autograd.Function):
    """Inductor keeps a pointwise function's inputs, if its backward pass needs any value, and nothing else."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], arguments: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        input_ids = list(map(id, inputs))
        needs_grad = [x.requires_grad for x in inputs]
        backward_needs_values = False

        def on_save(saved: Tensor) -> Tensor:
            nonlocal backward_needs_values
            backward_needs_values = True
            return saved.detach()

        def compute(*inputs: Tensor) -> Tensor:
            # The eager graph lives on copies, which are not the device's memory.
            ctx.copies = [x.detach().clone().requires_grad_(needs) for x, needs in zip(inputs, needs_grad, strict=True)]
            given = _replaced(arguments, dict(zip(input_ids, ctx.copies, strict=True)))
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(on_save, lambda x: x):
                ctx.output = with_device_generator(function, given, {})
            return ctx.output.detach().clone()

        output = as_kernel(function.__name__, compute)(*inputs)
        ctx.name = f"{function.__name__} backward"
        saved_inputs = inputs if backward_needs_values else ()
        ctx.save_for_backward(*saved_inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def differentiate(grad: Tensor) -> list[Tensor | None]:
            output = vars(ctx).pop("output")
            copies = vars(ctx).pop("copies")
            found = iter(torch.autograd.grad(output, [x for x in copies if x.requires_grad], grad))
            return [next(found) if x.requires_grad else None for x in copies]

        saved = ctx.saved_tensors
        with inside_the_device():
            gradients = differentiate(grad)
            outputs = tensors_in(gradients)
            put_on_device(outputs)
        capture(differentiate, (grad,), {}, gradients)
        if saved:  # A sum only hands its gradient on.
            COUNTS.launch(ctx.name, [grad, *saved, *outputs])
        return None, None, *gradients


def replace_compiler() -> None:
    """Call it before Megatron is imported. Every other compiled function runs as it is written."""
    torch.compiler.set_stance("force_eager")
    original = torch.compile

    def compile_pointwise(function: Any = None, **options: Any) -> Any:
        if not getattr(function, "__module__", "").startswith(_POINTWISE):
            return original(function, **options)

        def run_eagerly(*arguments: Any) -> Any:
            return with_device_generator(function, arguments, {})

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            inputs = list({id(x): x for x in tensors_in(arguments)}.values())  # each once
            if torch._C._is_torch_function_all_disabled():
                return function(*arguments)  # One compiled function calls another.
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                return _Compiled.apply(function, arguments, *inputs)
            return as_kernel(function.__name__, run_eagerly)(*arguments)

        return run

    torch.compile = compile_pointwise  # type: ignore[assignment]
