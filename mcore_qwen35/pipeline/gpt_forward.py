"""A chunk's forward pass as `GPTModel` has it, for a host that computes its own loss."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.model.microbatch import HostBatch, MicroBatch
from mcore_qwen35.pipeline import relay
from mcore_qwen35.pipeline.documents_check import require_same_documents
from mcore_qwen35.pipeline.gpt_arguments import Gathered, GptArguments
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.pipeline.replicas import check_finalize_function


def as_gpt(
    chunk: Any, arguments: GptArguments, gathers_logits: bool
) -> tuple[MicroBatch, Callable[[dict[str, Tensor]], Tensor]]:
    """The host's loss is unknown here, so the MTP loss joins the backward pass. Without one, the head is skipped."""
    plan, drafter = chunk.plan, chunk.drafter if torch.is_grad_enabled() else None
    _check_arguments(chunk, arguments, trains_drafter=drafter is not None)
    gathered = arguments.on_host(_shape_of(chunk, arguments), chunk.config, chunk.pg_collection, chunk.device)
    host = gathered.batch
    require_same_documents(host.spans, plan, chunk.pg_collection.pp)
    if len(outside := host.tokens[(host.tokens < 0) | (host.tokens >= chunk.architecture.vocab_size)]):
        raise UserError(f"The token {int(outside[0])} is outside the vocabulary of {chunk.architecture.vocab_size}.")
    inputs = host.microbatch(*drafter.prepare(host) if drafter and (plan.has_drafter or plan.projects) else ())

    def finish(states: dict[str, Tensor]) -> Tensor:
        if plan.has_drafter and not drafter:
            states = states | dict.fromkeys(mtp_hiddens(chunk.placement.mtp_steps), states[HIDDEN])
        output = states[HIDDEN] if plan.has_loss else relay.pack(plan.sends, states)
        if drafter and (drafted := chunk.drafts_with_loss_here(states)):
            losses = _gpt_accumulator(chunk, host, drafter)
            output = chunk.objective.attach_draft_losses(
                output, states[HIDDEN], drafted, chunk.output_weight, inputs, losses
            )
        return _losses_or_logits(chunk, output, gathered, gathers_logits) if plan.has_loss else output

    return inputs, finish


def _check_arguments(chunk: Any, arguments: GptArguments, trains_drafter: bool) -> None:
    plan = chunk.plan
    if chunk.placement.standalone_drafter or chunk.placement.frozen_trunk or chunk.placement.vision:
        raise UserError("This model needs micro-batches from Bridge.make_microbatch.")
    if torch.is_grad_enabled():
        check_finalize_function(chunk)
    targets_are_ids = arguments.labels is None and arguments.loss_mask is not None
    needs_ids = plan.has_mtp or (plan.has_mtp_loss and targets_are_ids)
    if arguments.input_ids is None and (plan.embeds_input or (trains_drafter and needs_ids)):
        raise UserError(f"The stage with the {plan.describe()} needs input_ids. Pass them on every stage.")
    if not plan.embeds_input and chunk.received is None:
        raise UserError("This stage received nothing. Run it with Megatron's schedule, or call set_input_tensor.")


def _shape_of(chunk: Any, arguments: GptArguments) -> tuple[int, int]:
    """Returns the [batch, seq] of this CP rank's tokens, which a later stage may not have been given."""
    ways = chunk.tp_group.size() if chunk.config.sequence_parallel else 1
    if chunk.received is not None:
        return chunk.received.shape[1], len(chunk.received) // len(chunk.plan.receives) * ways
    assert arguments.input_ids is not None
    if arguments.input_ids.dim() != 2:
        raise UserError(f"input_ids is {list(arguments.input_ids.shape)}, and it must be [batch, seq].")
    batch, seq = arguments.input_ids.shape
    if seq % ways:
        raise UserError(f"Sequence parallelism needs a multiple of {ways} tokens in a row; input_ids has {seq}.")
    return batch, seq


def _gpt_accumulator(chunk: Any, host: HostBatch, drafter: Drafter) -> LossAccumulator:
    """Scales the MTP loss as `GPTModel` does.

    With `calculate_per_token_loss` it is a sum, which Megatron goes on to divide by the host's count of tokens.
    Without, it is a mean over the micro-batch, and Megatron averages the gradients of the CP ranks' parts.
    """
    assert host.weights is not None
    steps, cp = range(1, drafter.num_steps + 1), chunk.pg_collection.cp.size()
    counts = [float((host.weights.roll(-step, 1) * host.has_ahead(step)).sum()) for step in steps]
    divisors = [1.0 if chunk.config.calculate_per_token_loss else (count or 1.0) / cp for count in counts]
    shares = zip(drafter.shares([round(count) for count in counts]), divisors, strict=True)
    scales = [0.0, *(chunk.config.mtp_loss_scaling_factor * share / divisor for share, divisor in shares)]
    if chunk.draft_totals is None:
        chunk.draft_totals = torch.zeros(2, len(scales), dtype=torch.float64, device=chunk.device)
    sums, tokens = chunk.draft_totals

    def count_and_scale() -> Tensor:
        """The loss is computed in the backward pass, so only then do its tokens count."""
        tokens[1:] += host.to_device(torch.tensor(counts, dtype=torch.float64) / cp)
        return MTPLossAutoScaler.main_loss_backward_scale

    return LossAccumulator(scales, sums, None, count_and_scale)


def _losses_or_logits(chunk: Any, hidden: Tensor, gathered: Gathered, gathers_logits: bool) -> Tensor:
    """Both are for the tokens that the host gave this CP rank, in its order."""
    host, own_places, labels = gathered
    batch, weight = len(host.tokens), chunk.output_weight
    whole = gather_from_sequence_parallel_region(chunk.output_layer.flattened(hidden), group=chunk.pg_collection.cp)
    rows = (own_places * batch + torch.arange(batch)[:, None]).flatten()
    if labels is None:
        logits = chunk.output_layer.logits(whole.index_select(0, host.to_device(rows)), weight, gathers_logits)
        return logits.unflatten(0, (batch, -1))
    if labels.max() >= chunk.architecture.vocab_size:
        raise UserError(f"The label {int(labels.max())} is outside the vocabulary of {chunk.architecture.vocab_size}.")
    supervised = (labels.flatten() >= 0).nonzero()[:, 0]
    at, rows, wanted = map(host.to_device, (supervised, rows[supervised], labels.flatten()[supervised]))
    losses = chunk.output_layer.token_losses(whole.index_select(0, rows), weight, wanted)
    return losses.new_zeros(labels.numel()).index_copy(0, at, losses).view(labels.shape)
