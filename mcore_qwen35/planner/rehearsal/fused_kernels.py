"""Hollow stand-ins for the fused kernels of packages that a GPU machine has and this one may lack.

Those for flash-linear-attention allocate what its release 0.6.2 does: they save the same tensors for the backward
pass, and hold the same temporaries at once. So the order and the lifetime of each tensor here set the counted peak.
"""

import importlib
import math
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.kernels import cross_entropy, flash_linear
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, source_line
from mcore_qwen35.planner.virtual_gpu.device_tensors import as_kernel
from mcore_qwen35.planner.virtual_gpu.triton_kernels import do_nothing

_CHUNK = 64


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape or like.shape, dtype=dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
        inputs = [each.contiguous() for each in (x, weight, gate) if each is not None]
        output = _empty(x)
        scales = _empty(x, *x.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(scales, *inputs)
        COUNTS.launch("rms_norm", [*inputs, output, scales])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [_empty(x) for x in ctx.saved_tensors[1:]]
        COUNTS.launch("rms_norm backward", [grad.contiguous(), *ctx.saved_tensors, *gradients])
        d_x, d_weight, *d_gate = gradients
        return d_x, d_weight, d_gate[0] if d_gate else None


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = _empty(x)
        COUNTS.launch("causal_conv1d", [x, weight, output])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        before_activation = _empty(x)
        COUNTS.launch("causal_conv1d", [x, weight, before_activation])
        chunks = len(x) * math.ceil(x.shape[1] / _CHUNK)
        d_weight_by_chunk = _empty(x, chunks, *weight.shape, dtype=torch.float32)
        d_x = _empty(x)
        COUNTS.launch("causal_conv1d backward", [x, weight, before_activation, grad, d_x, d_weight_by_chunk])
        return d_x, d_weight_by_chunk.sum(0).to(weight.dtype)


def _chunk_states(k: Tensor, v: Tensor) -> Tensor:
    batch, seq, _, key_dim = k.shape
    _, _, value_heads, value_dim = v.shape
    return _empty(k, batch, math.ceil(seq / _CHUNK), value_heads, key_dim, value_dim)


def _key_for_each_value_head(k: Tensor, v: Tensor) -> Tensor:
    return _empty(k, *v.shape[:3], k.shape[3])


def _summed_to_key_heads(by_value_head: Tensor, k: Tensor) -> Tensor:
    return by_value_head.unflatten(2, (k.shape[2], -1)).sum(3)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        normed_q = _empty(q)
        normed_k = _empty(k)
        summed_g = _empty(g)
        inverses = _empty(k, *v.shape[:3], _CHUNK)  # of each chunk's triangular matrix
        COUNTS.launch("l2norm", [q, k, normed_q, normed_k])
        w = _key_for_each_value_head(k, v)
        u = _empty(v)
        new_values = _empty(v)
        states = _chunk_states(k, v)
        COUNTS.launch("delta rule: inside chunks", [normed_k, v, summed_g, beta, inverses, w, u])
        COUNTS.launch("delta rule: across chunks", [normed_k, w, u, new_values, states])
        output = _empty(v)
        COUNTS.launch("delta rule: output", [normed_q, normed_k, new_values, states, output])
        ctx.save_for_backward(normed_q, normed_k, v, summed_g, beta, inverses)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v, g, beta, inverses = ctx.saved_tensors
        w, d_w, d_q, d_k, more_d_k = (_key_for_each_value_head(k, v) for _ in range(5))
        u, new_values, d_new_values, d_v = (_empty(v) for _ in range(4))
        grad = grad.contiguous()
        states = _chunk_states(k, v)
        d_states = _chunk_states(k, v)
        COUNTS.launch("delta rule: inside chunks", [k, v, g, beta, inverses, w, u])
        COUNTS.launch("delta rule: across chunks", [k, w, u, new_values, states])
        COUNTS.launch("delta rule: values backward", [q, k, grad, d_v])
        COUNTS.launch("delta rule: across chunks backward", [q, k, w, grad, d_v, d_new_values, d_states])
        COUNTS.launch(
            "delta rule: output backward", [q, k, new_values, grad, d_new_values, states, d_states, d_q, d_k, d_w]
        )
        d_q, d_k = (_summed_to_key_heads(x, k) for x in (d_q, d_k))  # Neither is freed until both are summed.
        COUNTS.launch("delta rule: inside chunks backward", [k, v, g, beta, inverses, d_w, d_new_values, more_d_k, d_v])
        d_k.add_(_summed_to_key_heads(more_d_k, k))
        COUNTS.launch("l2norm backward", [q, k, d_q, d_k])
        return d_q, d_k, d_v, _empty(g), _empty(beta)


_FLASH_LINEAR: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": lambda q, k, v, g, beta, **_: (_DeltaRule.apply(q, k, v, g, beta), None),
    "causal_conv1d": lambda x, weight, **_: (_Conv.apply(x, weight), None),
    "rms_norm": lambda x, weight, **_: _Norm.apply(x, weight, None),
    "rms_norm_gated": lambda x, g, weight, **_: _Norm.apply(x, weight, g),
}


def stand_in_for_flash_linear() -> None:
    """Call it once Megatron is imported, which would look inside the package."""
    package = ModuleType("fla")
    sys.modules["fla"] = package
    vars(package).update(__version__="0.6.2")
    vars(flash_linear).update(functions=lambda: _FLASH_LINEAR)


def count_the_delta_rule() -> None:
    """Triton's kernels don't report FLOPs, so this counts the recurrence's three GEMMs with each head's state."""
    functions = flash_linear.functions()
    rule = functions["chunk_gated_delta_rule"]

    def counted(**arguments: Any) -> Any:
        flops = 6 * arguments["v"].numel() * arguments["k"].shape[-1]
        line = source_line()
        output, state = rule(**arguments)
        COUNTS.flops[line] += flops
        if output.requires_grad:
            output.register_hook(lambda _: COUNTS.flops.update({line: 2 * flops}))
        return output, state

    functions["chunk_gated_delta_rule"] = counted


def stand_in_for_triton() -> None:
    """Lets our own loss launch its kernels where Triton is absent."""

    class Kernel:
        def __init__(self, function: Callable[..., None]) -> None:
            self._launch = as_kernel(function.__name__, do_nothing)

        def __getitem__(self, grid: object) -> Any:
            return self._launch

    language = SimpleNamespace(tensor=Any, constexpr=Any)
    triton = SimpleNamespace(
        jit=lambda **_: Kernel,
        cdiv=lambda size, unit: (size + unit - 1) // unit,
        next_power_of_2=lambda size: 1 << (size - 1).bit_length(),
        language=language,
    )
    with mock.patch.dict(sys.modules, {"triton": triton, "triton.language": language}):
        kernels = importlib.import_module("mcore_qwen35.kernels.triton_loss")
    sys.modules[kernels.__name__] = kernels
    vars(cross_entropy).update(_HAS_TRITON=True)


def provide_fused_kernels() -> None:
    """Gives this process the fused kernels that a GPU machine would use, as stand-ins where a package is absent."""
    if not is_installed("triton"):
        stand_in_for_triton()
    # On Hopper, flash-linear-attention 0.5 has its backward pass only through tilelang.
    if not is_installed("fla") or not flash_linear.takes_grouped_keys():
        stand_in_for_flash_linear()
    count_the_delta_rule()
