"""flash-linear-attention's GPU kernels, behind the signatures of ours."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from packaging.version import Version
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels.documents import Documents

# Where each function is in 0.6, and where it was in 0.5.
_HOMES = {
    "chunk_gated_delta_rule": ("fla.ops.gated_delta_rule",),
    "causal_conv1d": ("fla.modules.causal_conv1d.ops", "fla.modules.convolution"),
    "rms_norm": ("fla.modules.norm.layernorm", "fla.modules.layernorm"),
    "rms_norm_gated": ("fla.modules.norm.fused_norm_gate", "fla.modules.fused_norm_gate"),
}


def _find(name: str) -> Callable[..., Any]:
    for module in _HOMES[name]:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            reason = error
    raise UserError(f"flash-linear-attention's {name} can't be imported ({reason}). Install its release 0.6.2.")


@functools.cache
def functions() -> dict[str, Any]:
    """Imports the package's functions. Call it at start-up, so that a missing one fails then, and not in a step."""
    return {name: _find(name) for name in _HOMES}


@functools.cache
def takes_grouped_keys() -> bool:
    """Returns whether value heads may share a key head. In 0.5 the backward pass that Hopper needs forbids it."""
    return Version(importlib.import_module("fla").__version__) >= Version("0.6")


def _packing_arguments(documents: Documents | None) -> dict[str, Tensor]:
    if not documents:
        return {}
    # Without the host's copy of the bounds, the package would wait to read the device's.
    arguments = {"cu_seqlens": documents.bounds, "cu_seqlens_cpu": documents.host_bounds}
    if takes_grouped_keys():
        # Without the chunks, it would wait to send its own to the device.
        arguments["chunk_indices"] = documents.chunks
    return arguments


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents | None = None) -> Tensor:
    """Computes `kernels.delta_rule.delta_rule`, from a zero state."""
    if not takes_grouped_keys():
        heads_per_key = v.shape[2] // k.shape[2]
        q = q.repeat_interleave(heads_per_key, dim=2)
        k = k.repeat_interleave(heads_per_key, dim=2)
    output, _ = functions()["chunk_gated_delta_rule"](
        q=_batch_first(q),
        k=_batch_first(k),
        v=_batch_first(v),
        g=_batch_first(g),
        beta=_batch_first(beta),
        use_qk_l2norm_in_kernel=True,
        **_packing_arguments(documents),
    )
    return output.transpose(0, 1)


def causal_conv(x: Tensor, weight: Tensor, documents: Documents | None = None) -> Tensor:
    """Computes `kernels.causal_conv.causal_conv`."""
    convolve = functions()["causal_conv1d"]
    output, _ = convolve(x=_batch_first(x), weight=weight, activation="silu", **_packing_arguments(documents))
    return output.transpose(0, 1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computes `kernels.norm.rms_norm` without a gate."""
    return functions()["rms_norm"](x=x, weight=weight, bias=None, eps=eps)


def gated_rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    """Computes `kernels.norm.rms_norm` with a gate."""
    return functions()["rms_norm_gated"](x=x, g=gate, weight=weight, bias=None, activation="swish", eps=eps)
