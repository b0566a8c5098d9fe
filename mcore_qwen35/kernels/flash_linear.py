"""flash-linear-attention's GPU kernels, behind the signatures of ours.

The package hands the delta rule to FlashQLA where that is installed, unless it is asked to compute the gates itself.
"""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.gdn_heads import RuleInputs

# Where each function is in 0.6, and where it was in 0.5.
_HOMES = {
    "chunk_gated_delta_rule": ("fla.ops.gated_delta_rule",),
    "build_cp_context": ("fla.ops.cp",),
    "rms_norm": ("fla.modules.norm.layernorm", "fla.modules.layernorm"),
}
# It leaves 4e-18 of a state. A chunk's log decays are summed in fp32, so a larger one would cost precision.
_FORGETTING_LOG_DECAY = -40.0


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


def _call_rule(inputs: RuleInputs, **arguments: Any) -> Tensor:
    q, k, v, log_decay, beta = inputs
    if not takes_grouped_keys():
        heads_per_key = v.shape[2] // k.shape[2]
        q = q.repeat_interleave(heads_per_key, dim=2)
        k = k.repeat_interleave(heads_per_key, dim=2)
    output, _ = functions()["chunk_gated_delta_rule"](
        q=_batch_first(q),
        k=_batch_first(k),
        v=_batch_first(v),
        g=_batch_first(log_decay),
        beta=_batch_first(beta),
        **arguments,
    )
    return output.transpose(0, 1)


def delta_rule(inputs: RuleInputs, documents: Documents | None = None) -> Tensor:
    """Computes `kernels.delta_rule.delta_rule` from a zero state, for q and k that are normalised already."""
    return _call_rule(inputs, **_packing_arguments(documents))


def forgetting_between_documents(inputs: RuleInputs, positions: Tensor) -> RuleInputs:
    """Makes the state decay to nothing at each document's first token, so that the rule needs no documents' bounds."""
    is_first = (positions == 0)[:, None, None]
    return inputs._replace(log_decay=inputs.log_decay.masked_fill(is_first, _FORGETTING_LOG_DECAY))


def delta_rule_across_ranks(inputs: RuleInputs, group: dist.ProcessGroup) -> Tensor:
    """Computes `delta_rule` of one sequence, of which each rank has an equal run in turn.

    A run's effect on the state is an affine map. The ranks all-gather their maps, from which each has its first state.
    """
    seq, batch, heads, _ = inputs.v.shape
    # The package takes one row here, so the batch's rows become more heads.
    as_one_row = RuleInputs(*(x.flatten(1, 2)[:, None] for x in inputs))
    own_run, context = _context_of_runs(seq, group, inputs.v.device)
    # The package caches what it derives from a tensor of bounds. A CUDA graph must not read memory that it may free.
    context = copy.copy(context)
    context.cu_seqlens = own_run.bounds.clone()
    output = _call_rule(as_one_row, cp_context=context, **_packing_arguments(own_run))
    return output[:, 0].unflatten(1, (batch, heads))


@functools.lru_cache
def _context_of_runs(seq: int, group: dist.ProcessGroup, device: torch.device) -> tuple[Documents, Any]:
    whole = torch.tensor([0, seq * group.size()], dtype=torch.int32)
    bounds = whole.to(device, non_blocking=True)
    return Documents.of([seq], device), functions()["build_cp_context"](bounds, group, cu_seqlens_cpu=whole)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computes `kernels.norm.rms_norm` without a gate."""
    return functions()["rms_norm"](x=x, weight=weight, bias=None, eps=eps)
