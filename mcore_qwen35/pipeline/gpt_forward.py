"""A chunk's forward pass as `GPTModel` has it, for a host that computes its own loss."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.model.microbatch import HostBatch, MicroBatch
from mcore_qwen35.pipeline import relay, routed_experts
from mcore_qwen35.pipeline.gpt_arguments import GptArguments
from mcore_qwen35.pipeline.gpt_outputs import last_stage_output, what_to_return
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.pipeline.replicas import check_finalize_function

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

_NO_DIGEST = "absent"  # The stage before has not run: the host is trying this stage alone.
# Micro-batches so far, by pipeline group and stage. All models share the count, as they share the group's transfers.
_microbatches_seen: Counter[tuple[str, int]] = Counter()


def prepare_gpt_forward(
    chunk: ModelChunk, arguments: GptArguments
) -> tuple[MicroBatch, Callable[[dict[str, Tensor]], Tensor]]:
    """Returns the micro-batch, and the function that makes the stage's output from its named tensors.

    The host's loss is unknown here, so the MTP loss joins the backward pass. Under `no_grad` the head is skipped.
    """
    plan = chunk.plan
    drafter = chunk.drafter if torch.is_grad_enabled() else None
    arguments.require_causal()
    _check_arguments(chunk, arguments, trains_drafter=drafter is not None)
    returns = what_to_return(chunk, arguments)
    gathered = arguments.on_host(_local_shape(chunk, arguments), chunk.config, chunk.pg_collection, chunk.device)
    host = gathered.batch
    _require_same_documents(host.spans, plan, chunk.pg_collection.pp)
    _require_in_vocabulary(host.tokens, chunk.architecture.vocab_size)
    if drafter and (plan.has_drafter or plan.projects):
        drafts, drafter_inputs = drafter.prepare(host)
        inputs = host.microbatch(drafts, drafter_inputs)
    else:
        inputs = host.microbatch()
    choices = routed_experts.layer_choices(chunk, arguments, gathered)
    inputs = replace(inputs, expert_choices=choices)

    def finish(states: dict[str, Tensor]) -> Tensor:
        if arguments.record_experts and choices is not None:
            chunk.expert_records.append(routed_experts.recorded(chunk, choices, gathered))
        if plan.has_drafter and not drafter:
            # The head was skipped, but the next stage expects as many tensors as ever.
            states = states | dict.fromkeys(mtp_hiddens(chunk.placement.mtp_steps), states[HIDDEN])
        output = states[HIDDEN] if plan.has_loss else relay.pack(plan.sends, states)
        drafted = chunk.drafts_with_loss_here(states)
        if drafter and drafted:
            accumulator = _gpt_accumulator(chunk, host, drafter, arguments.mtp_num_tokens)
            output = chunk.objective.attach_draft_losses(
                output, states[HIDDEN], drafted, chunk.output_weight, inputs, accumulator
            )
        if not plan.has_loss:
            return output
        return last_stage_output(chunk, output, gathered, arguments, returns)

    return inputs, finish


def _check_arguments(chunk: ModelChunk, arguments: GptArguments, trains_drafter: bool) -> None:
    plan = chunk.plan
    if chunk.placement.standalone_drafter or chunk.placement.frozen_trunk or chunk.placement.vision:
        raise UserError("This model needs micro-batches from Bridge.make_microbatch.")
    if torch.is_grad_enabled():
        check_finalize_function(chunk)
    targets_are_ids = arguments.labels is None and arguments.loss_mask is not None
    mtp_needs_ids = plan.has_mtp or (plan.has_mtp_loss and targets_are_ids)
    if arguments.input_ids is None and (plan.embeds_input or (trains_drafter and mtp_needs_ids)):
        raise UserError(f"The stage with the {plan.describe()} needs input_ids. Pass them on every stage.")
    if not plan.embeds_input and chunk.received is None:
        raise UserError("This stage received nothing. Run it with Megatron's schedule, or call set_input_tensor.")


def _local_shape(chunk: ModelChunk, arguments: GptArguments) -> tuple[int, int]:
    """Returns the [batch, seq] of this CP rank's tokens, which a later stage may not have been given."""
    sp_size = chunk.tp_group.size() if chunk.config.sequence_parallel else 1
    if chunk.received is not None:
        seq_on_sp_rank = len(chunk.received) // len(chunk.plan.receives)
        return chunk.received.shape[1], seq_on_sp_rank * sp_size
    assert arguments.input_ids is not None
    if arguments.input_ids.dim() != 2:
        raise UserError(f"input_ids is {list(arguments.input_ids.shape)}, and it must be [batch, seq].")
    batch, seq = arguments.input_ids.shape
    if seq % sp_size:
        raise UserError(f"Sequence parallelism needs a multiple of {sp_size} tokens in a row; input_ids has {seq}.")
    return batch, seq


def _require_same_documents(spans: Sequence[int], plan: StagePlan, pipeline: dist.ProcessGroup) -> None:
    """Checks that the host told this stage and the one before of the same documents. Call it once a micro-batch.

    A stage that is given no `packed_seq_params` can't see that the row is packed, and would run across its documents.
    The host's schedule fixes the shape of the pipeline's tensor, so each stage leaves a digest of `spans` for the next
    in the process group's store. It is there before the tensor is sent, so no stage ever waits for one.
    """
    if pipeline.size() == 1:
        return
    store = pipeline.get_group_store()
    _microbatches_seen[pipeline.group_name, plan.index] += 1
    number = _microbatches_seen[pipeline.group_name, plan.index]
    digest = hashlib.sha256(repr(list(spans)).encode()).hexdigest()
    if not plan.embeds_input:
        key = f"mcore_qwen35/documents/{plan.index}/{number}"
        earlier = store.compare_set(key, "", _NO_DIGEST).decode()
        store.delete_key(key)
        if earlier not in (digest, _NO_DIGEST):
            raise UserError(
                f"Stages {plan.index - 1} and {plan.index} of the layout were given different packed_seq_params for "
                "one micro-batch, or one of them was given none. Pass the same on every stage."
            )
    if not plan.has_loss:
        key = f"mcore_qwen35/documents/{plan.index + 1}/{number}"
        store.set(key, digest)
        store.check([key])  # `set` doesn't wait for the server, and this does.


def _require_in_vocabulary(tokens: Tensor, vocab_size: int) -> None:
    outside = tokens[(tokens < 0) | (tokens >= vocab_size)]
    if len(outside):
        raise UserError(f"The token {int(outside[0])} is outside the vocabulary of {vocab_size}.")


def _gpt_accumulator(chunk: ModelChunk, host: HostBatch, drafter: Drafter, num_tokens: float | None) -> LossAccumulator:
    """Scales the MTP loss as `GPTModel` does.

    With `calculate_per_token_loss` it is a sum, which Megatron goes on to divide by the host's count of tokens.
    Without, it is a mean over the micro-batch, and Megatron averages the gradients of the CP ranks' parts.
    In both cases, the host's `num_tokens` replaces what the sum is divided by here.
    """
    assert host.weights is not None
    cp = chunk.pg_collection.cp.size()
    counts = []  # of each step's targets, weighted
    for step in range(1, drafter.num_steps + 1):
        weights = host.weights.roll(-step, 1) * host.has_ahead(step)
        counts.append(float(weights.sum()))
    shares = drafter.shares([round(count) for count in counts])
    scales = [0.0]  # The LM loss is the host's.
    for share, count in zip(shares, counts, strict=True):
        divisor = num_tokens or 1.0
        if not chunk.config.calculate_per_token_loss:
            divisor = (num_tokens or count or 1.0) / cp
        scales.append(chunk.config.mtp_loss_scaling_factor * share / divisor)
    if chunk.draft_totals is None:
        chunk.draft_totals = torch.zeros(2, len(scales), dtype=torch.float64, device=chunk.device)
    loss_sums, token_counts = chunk.draft_totals

    def count_and_scale() -> Tensor:
        """The loss is computed in the backward pass, so only then do its tokens count."""
        token_counts[1:] += host.to_device(torch.tensor(counts, dtype=torch.float64) / cp)
        return MTPLossAutoScaler.main_loss_backward_scale

    return LossAccumulator(scales, loss_sums, schedule_scale=count_and_scale)
