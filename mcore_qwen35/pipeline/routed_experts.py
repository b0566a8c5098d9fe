"""Converts the routers' choices between the host's [batch, seq, layers, top-k] and each layer's own tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.router_replay import OWN_CHOICE, LayerChoices
from mcore_qwen35.pipeline.gpt_arguments import Gathered, GptArguments

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


def layer_choices(chunk: ModelChunk, arguments: GptArguments, gathered: Gathered) -> list[LayerChoices] | None:
    """Returns an entry for each of the stage's layers, or None if the host neither gives experts nor records them."""
    given = arguments.routed_experts
    if given is None and not arguments.record_experts:
        return None
    _check(chunk, given, gathered)
    layers = chunk.plan.layers
    if given is None or not layers:
        return [LayerChoices(None) for _ in layers]
    host = gathered.batch
    on_cp_rank = given[:, :, layers.start : layers.stop].to(chunk.device).long().transpose(0, 1).contiguous()
    in_megatrons_order = gather_from_sequence_parallel_region(on_cp_rank, group=chunk.pg_collection.cp)
    share, shares = host.share
    own_rows = host.to_device(gathered.order.flatten().argsort().chunk(shares)[share])
    own = in_megatrons_order[own_rows]  # [seq / shares, batch, layers, top-k]
    is_real = host.to_device(host.real.T.chunk(shares)[share])
    own = own.where(is_real[:, :, None, None], OWN_CHOICE)
    _require_distinct_experts(own, chunk.config.num_moe_experts)
    return [LayerChoices(of_layer) for of_layer in own.flatten(0, 1).unbind(1)]


def _check(chunk: ModelChunk, given: Tensor | None, gathered: Gathered) -> None:
    config = chunk.config
    if not config.num_moe_experts:
        raise UserError("routed_experts and record_experts need a model with experts, and this one is dense.")
    if config.moe_router_fusion:
        raise UserError("Megatron's fused router can't record or replay its experts. Remove moe_router_fusion.")
    expected = (len(gathered.batch.tokens), len(gathered.own_places), config.num_layers, config.moe_router_topk)
    if given is not None and (given.shape != expected or given.is_floating_point()):
        raise UserError(
            f"routed_experts is {list(given.shape)} of {given.dtype}. It must be integers in the shape "
            f"{list(expected)}: this rank's batch and tokens, the decoder's layers, and the experts of a token."
        )


def _require_distinct_experts(experts: Tensor, num_experts: int) -> None:
    """A repeated expert would make the dispatcher send fewer tokens than it has counted."""
    ordered = experts.sort(-1).values
    leaves_the_choice = (experts == OWN_CHOICE).all(-1)
    is_valid = (ordered[..., 0] >= 0) & (ordered[..., -1] < num_experts) & (ordered.diff() > 0).all(-1)
    is_wrong = ~(is_valid | leaves_the_choice)
    if is_wrong.any():
        raise UserError(
            f"routed_experts gives a token the experts {experts[is_wrong][0].tolist()}. They must be distinct and from "
            f"0 to {num_experts - 1}, or all {OWN_CHOICE} to let the router choose."
        )


def recorded(chunk: ModelChunk, choices: Sequence[LayerChoices], gathered: Gathered) -> Tensor:
    """Returns what the stage's layers chose, on the host: [batch, seq, its layers, top-k] for the host's tokens."""
    batch = len(gathered.batch.tokens)
    topk = chunk.config.moe_router_topk
    if not choices:
        return torch.empty(batch, len(gathered.own_places), 0, topk, dtype=torch.int16)
    chosen = torch.stack([of_layer.chosen for of_layer in choices if of_layer.chosen is not None], dim=1)
    chosen = chosen.view(-1, batch, len(choices), topk).int()
    if chunk.config.sequence_parallel:
        chosen = gather_from_sequence_parallel_region(chosen, group=chunk.tp_group)
    whole = gather_from_sequence_parallel_region(chosen, group=chunk.pg_collection.cp)
    return whole.to("cpu", torch.int16)[gathered.own_places].transpose(0, 1)


def take_records(chunks: Sequence[ModelChunk]) -> list[Tensor]:
    """Joins all stages' records of each micro-batch, on every rank of the pipeline, and forgets them."""
    own = {}
    for chunk in chunks:
        own[chunk.plan.index] = chunk.expert_records
        chunk.expert_records = []
    pipeline = chunks[0].pg_collection.pp
    by_rank: list[Any] = [None] * pipeline.size()
    dist.all_gather_object(by_rank, own, group=pipeline)
    by_stage = {index: records for of_rank in by_rank for index, records in of_rank.items()}
    in_order = [by_stage[index] for index in sorted(by_stage)]
    counts = [len(records) for records in in_order]
    if len(set(counts)) > 1:
        raise UserError(f"The stages recorded {counts} micro-batches. Pass record_experts=True on every stage.")
    return [torch.cat(of_microbatch, dim=2) for of_microbatch in zip(*in_order, strict=True)]
