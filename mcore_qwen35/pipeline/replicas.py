"""Keeps the copies of a replicated tensor equal, by giving each the sum of all their gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import distributed
from torch import Tensor

from mcore_qwen35.compat.groups import pipeline_subgroup
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Placement
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

# While it is set, our own sum follows, and chunks show Megatron no embedding to sum.
_OUR_SUM_FOLLOWS = ContextVar("our_sum_follows", default=False)


def replica_groups(placement: Placement) -> dict[str, dist.ProcessGroup]:
    """Returns a group for each tensor that this rank shares with other pipeline ranks. Every rank calls it."""
    groups = {}
    for key in placement.replicas:
        ranks = placement.ranks_holding(key)
        if len(ranks) <= 1:
            continue
        group = pipeline_subgroup(ranks, key)
        if group is not None:
            groups[key] = group
    return groups


def unwrapped(chunks: Iterable[Any]) -> list[ModelChunk]:
    """Returns the chunks without DDP, or whatever else holds them as its `module`."""
    bare = []
    for chunk in chunks:
        while hasattr(chunk, "module"):
            chunk = chunk.module
        bare.append(chunk)
    return bare


def finalize_model_grads(model: Sequence[Any], *args: Any, **kwargs: Any) -> None:
    """Runs Megatron's function of this name, and then sums the gradients of all copies of each replicated tensor.

    Args:
        model: This rank's chunks, each inside Megatron's DDP.
        args, kwargs: Passed on to Megatron's function.
    """
    token = _OUR_SUM_FOLLOWS.set(True)
    try:
        distributed.finalize_model_grads(model, *args, **kwargs)
    finally:
        _OUR_SUM_FOLLOWS.reset(token)
    sum_replica_gradients(unwrapped(model))


def sum_replica_gradients(chunks: Sequence[ModelChunk]) -> None:
    """Gives each copy the sum over this rank's chunks and the other ranks. Megatron would sum only one copy a rank."""
    if not chunks[0].copies_are_checked:
        _require_copies_to_train_alike(chunks)
    gradients: dict[str, list[Tensor]] = {}
    for chunk in chunks:
        for name, (key, _) in chunk.copies.items():
            parameter = chunk.get_parameter(name)
            if parameter.requires_grad:
                gradients.setdefault(key, []).append(parameter.main_grad)
    for key, (total, *others) in sorted(gradients.items()):
        for gradient in others:
            total.add_(gradient)
        if key in chunks[0].replica_groups:
            dist.all_reduce(total, group=chunks[0].replica_groups[key])
        for gradient in others:
            gradient.copy_(total)


def _require_copies_to_train_alike(chunks: Sequence[ModelChunk]) -> None:
    """A host may freeze the embedding on the first stage alone. The other copies would wait for it, or drift."""
    trains: dict[str, set[bool]] = {}
    for chunk in chunks:
        for name, (key, _) in chunk.copies.items():
            trains.setdefault(key, set()).add(chunk.get_parameter(name).requires_grad)
    for key, found in sorted(trains.items()):
        some_are_frozen = False in found
        some_train = True in found
        seen = torch.tensor([some_are_frozen, some_train], dtype=torch.int32, device=chunks[0].device)
        if key in chunks[0].replica_groups:
            dist.all_reduce(seen, group=chunks[0].replica_groups[key])
        if seen.all():
            raise UserError(f"Some stages' copies of {key} are frozen and some train. Set requires_grad alike on all.")
    chunks[0].copies_are_checked = True


def weight_for_stock_sum(chunk: ModelChunk) -> Tensor | None:
    """Returns the parameter that Megatron's own `finalize_model_grads` is to sum over its embedding group, if any."""
    if _OUR_SUM_FOLLOWS.get():
        return None
    _require_right_stock_sum(chunk)
    names = list(chunk.copies)
    return chunk.get_parameter(names[0]) if names else None


def check_finalize_function(chunk: ModelChunk) -> None:
    """Refuses at the first forward pass what `weight_for_stock_sum` would refuse at the end of the step."""
    function = chunk.config.finalize_model_grads_func
    function = getattr(function, "func", function)  # It may be inside a `partial`.
    if function is distributed.finalize_model_grads:
        _require_right_stock_sum(chunk)


def _require_right_stock_sum(chunk: ModelChunk) -> None:
    """Megatron sums one parameter of each rank in its embedding group. Only that group's members know who they are."""
    placement = chunk.placement
    groups = chunk.pg_collection
    if not placement.replicas:
        return
    if any(not chunk.get_parameter(name).requires_grad for name in chunk.copies):
        return
    pipeline = dist.get_process_group_ranks(groups.pp)
    holders = [pipeline[copy.stage.pp_rank] for copy in placement.replicas[EMBEDDING]]
    if groups.embd is None:
        is_right = dist.get_rank() not in holders
    else:
        is_right = sorted(holders) == dist.get_process_group_ranks(groups.embd)
    if not is_right or OUTPUT in placement.replicas:
        raise UserError(
            f'With the layout "{placement.layout}", Megatron\'s own finalize_model_grads would not sum the gradients '
            "of every copy of the embedding. Use ours, which calls it: "
            "`bridge.config.finalize_model_grads_func = bridge.finalize_model_grads`."
        )
