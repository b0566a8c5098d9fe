"""flash-linear-attention's GPU kernels, behind the signatures of ours."""

import functools
import importlib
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


@functools.cache
def functions() -> dict[str, Any]:
    """Call it at start-up, so that a release that has moved one fails then and not in the first step."""
    found = {}
    for name, homes in _HOMES.items():
        for home in homes:
            try:
                found[name] = getattr(importlib.import_module(home), name)
                break
            except (ImportError, AttributeError) as error:
                reason = error
        else:
            raise UserError(f"flash-linear-attention's {name} can't be imported ({reason}). Install its release 0.6.2.")
    return found


@functools.cache
def takes_grouped_keys() -> bool:
    """In 0.5 the backward pass that Hopper needs takes only a key head for each value head."""
    return Version(importlib.import_module("fla").__version__) >= Version("0.6")


def _bounds(documents: Documents | None) -> dict[str, Tensor]:
    """Without the host's copy, the package would wait to read the device's, and without the chunks to send its own."""
    if not documents:
        return {}
    chunks = {"chunk_indices": documents.chunks} if takes_grouped_keys() else {}
    return {"cu_seqlens": documents.bounds, "cu_seqlens_cpu": documents.host_bounds, **chunks}


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents | None = None) -> Tensor:
    if not takes_grouped_keys():
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    tensors = {name: _batch_first(x) for name, x in {"q": q, "k": k, "v": v, "g": g, "beta": beta}.items()}
    output, _ = functions()["chunk_gated_delta_rule"](**tensors, use_qk_l2norm_in_kernel=True, **_bounds(documents))
    return output.transpose(0, 1)


def causal_conv(x: Tensor, weight: Tensor, documents: Documents | None = None) -> Tensor:
    output, _ = functions()["causal_conv1d"](x=_batch_first(x), weight=weight, activation="silu", **_bounds(documents))
    return output.transpose(0, 1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functions()["rms_norm"](x=x, weight=weight, bias=None, eps=eps)


def gated_rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    return functions()["rms_norm_gated"](x=x, g=gate, weight=weight, bias=None, activation="swish", eps=eps)
