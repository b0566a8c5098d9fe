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
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.kernels import cross_entropy, flash_linear, fused
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, source_line
from mcore_qwen35.planner.virtual_gpu.device_tensors import as_kernel
from mcore_qwen35.planner.virtual_gpu.triton_kernels import do_nothing

_CHUNK = 64


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape or like.shape, dtype=dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        output = _empty(x)
        scales = _empty(x, *x.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(x, weight, scales)
        COUNTS.launch("rms_norm", [x, weight, output, scales])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, scales = ctx.saved_tensors
        d_x = _empty(x)
        d_weight = _empty(weight)
        COUNTS.launch("rms_norm backward", [grad.contiguous(), x, weight, scales, d_x, d_weight])
        return d_x, d_weight


def _chunk_states(k: Tensor, v: Tensor) -> Tensor:
    batch, seq, _, key_dim = k.shape
    _, _, value_heads, value_dim = v.shape
    return _empty(k, batch, math.ceil(seq / _CHUNK), value_heads, key_dim, value_dim)


def _key_for_each_value_head(k: Tensor, v: Tensor) -> Tensor:
    return _empty(k, *v.shape[:3], k.shape[3])


def _summed_to_key_heads(by_value_head: Tensor, k: Tensor) -> Tensor:
    return by_value_head.unflatten(2, (k.shape[2], -1)).sum(3)


def _pass_state(k: Tensor, v: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns a CP rank's first state, from the affine maps of all ranks' runs."""
    key_dim = k.shape[3]
    _, _, heads, value_dim = v.shape
    own_map = _empty(k, heads, key_dim, value_dim + key_dim, dtype=torch.float32)
    COUNTS.launch("delta rule: the run's map", [k, v, own_map])
    maps = _empty(own_map, group.size() * heads, *own_map.shape[1:])
    dist.all_gather_into_tensor(maps, own_map, group)
    state = _empty(own_map, heads, key_dim, value_dim)
    COUNTS.launch("delta rule: merge the maps", [maps, state])
    return state


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cp_group: dist.ProcessGroup | None
    ) -> Tensor:
        summed_g = _empty(g)
        inverses = _empty(k, *v.shape[:3], _CHUNK)  # of each chunk's triangular matrix
        w = _key_for_each_value_head(k, v)
        u = _empty(v)
        COUNTS.launch("delta rule: inside chunks", [k, v, summed_g, beta, inverses, w, u])
        first_state = _pass_state(k, u, cp_group) if cp_group else None
        new_values = _empty(v)
        states = _chunk_states(k, v)
        COUNTS.launch("delta rule: across chunks", [k, w, u, new_values, states])
        output = _empty(v)
        COUNTS.launch("delta rule: output", [q, k, new_values, states, output])
        ctx.save_for_backward(q, k, v, summed_g, beta, inverses, first_state)
        ctx.cp_group = cp_group
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, inverses, _ = ctx.saved_tensors
        w, d_w, d_q, d_k, more_d_k = (_key_for_each_value_head(k, v) for _ in range(5))
        u, new_values, d_new_values, d_v = (_empty(v) for _ in range(4))
        grad = grad.contiguous()
        states = _chunk_states(k, v)
        d_states = _chunk_states(k, v)
        COUNTS.launch("delta rule: inside chunks", [k, v, g, beta, inverses, w, u])
        COUNTS.launch("delta rule: across chunks", [k, w, u, new_values, states])
        COUNTS.launch("delta rule: values backward", [q, k, grad, d_v])
        if ctx.cp_group:
            _pass_state(k, d_v, ctx.cp_group)
        COUNTS.launch("delta rule: across chunks backward", [q, k, w, grad, d_v, d_new_values, d_states])
        COUNTS.launch(
            "delta rule: output backward", [q, k, new_values, grad, d_new_values, states, d_states, d_q, d_k, d_w]
        )
        d_q, d_k = (_summed_to_key_heads(x, k) for x in (d_q, d_k))  # Neither is freed until both are summed.
        COUNTS.launch("delta rule: inside chunks backward", [k, v, g, beta, inverses, d_w, d_new_values, more_d_k, d_v])
        d_k.add_(_summed_to_key_heads(more_d_k, k))
        return d_q, d_k, d_v, _empty(g), _empty(beta), None


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cp_context: Any = None, **_: Any
) -> tuple[Tensor, None]:
    return _DeltaRule.apply(q, k, v, g, beta, cp_context.group if cp_context else None), None


_FLASH_LINEAR: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": _delta_rule,
    "build_cp_context": lambda bounds, group, **_: SimpleNamespace(group=group),
    "rms_norm": lambda x, weight, **_: _Norm.apply(x, weight),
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
    """Lets us launch our own kernels where Triton is absent."""

    class Kernel:
        def __init__(self, function: Callable[..., None]) -> None:
            self._launch = as_kernel(function.__name__, do_nothing)

        def __getitem__(self, grid: object) -> Any:
            return self._launch

    language = SimpleNamespace(tensor=object, constexpr=object)
    triton = SimpleNamespace(
        jit=lambda function=None, **_: Kernel(function) if function else Kernel,
        cdiv=lambda size, unit: (size + unit - 1) // unit,
        next_power_of_2=lambda size: 1 << (size - 1).bit_length(),
        language=language,
    )
    names = ["triton_loss", *(f"fused.{name}" for name in fused.MODULES.values())]
    with mock.patch.dict(sys.modules, {"triton": triton, "triton.language": language}):
        modules = [importlib.import_module(f"mcore_qwen35.kernels.{name}") for name in names]
    sys.modules.update({module.__name__: module for module in modules})
    vars(cross_entropy).update(_HAS_TRITON=True)


def provide_fused_kernels() -> None:
    """Gives this process the fused kernels that a GPU machine would use, as stand-ins where a package is absent."""
    if not is_installed("triton"):
        stand_in_for_triton()
    # On Hopper, flash-linear-attention 0.5 has its backward pass only through tilelang.
    if not is_installed("fla") or not flash_linear.takes_grouped_keys():
        stand_in_for_flash_linear()
    count_the_delta_rule()
