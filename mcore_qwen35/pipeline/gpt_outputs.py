"""What the last stage returns to a host: losses, logits, log-probabilities, hidden states or values.

Each is for the tokens that the host gave this CP rank, in its order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, get_args

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.pipeline.gpt_arguments import Gathered, GptArguments, Returns

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

_OF_LABELS = ("losses", "log_probs", "log_probs_and_entropy")
_AT_A_TEMPERATURE = ("log_probs", "log_probs_and_entropy")


def what_to_return(chunk: ModelChunk, arguments: GptArguments) -> Returns:
    """Returns what the host asked for, or else what `GPTModel` would give. Refuses what this model can't give."""
    has_value_head = chunk.placement.value_head
    returns = arguments.returns
    if returns is None:
        returns = "values" if has_value_head else "logits" if arguments.labels is None else "losses"
    if returns not in get_args(Returns):
        raise UserError(f"returns is {returns!r}; it takes {', '.join(get_args(Returns))}.")
    if returns == "values" and not has_value_head:
        raise UserError('returns="values" needs a model that was made with value_head=True.')
    if has_value_head and returns not in ("values", "hidden_states"):
        raise UserError(f"A model with a value head has no output projection, and so no {returns}.")
    if arguments.temperature is not None and returns not in _AT_A_TEMPERATURE:
        raise UserError('temperature needs returns="log_probs" or "log_probs_and_entropy".')
    if chunk.plan.has_loss and returns in _OF_LABELS and arguments.labels is None:
        raise UserError(f'returns="{returns}" needs labels on the last stage.')
    return returns


def last_stage_output(
    chunk: ModelChunk, hidden: Tensor, gathered: Gathered, arguments: GptArguments, returns: Returns
) -> Tensor:
    """`hidden` is this rank's [seq, batch, hidden] after the final norm."""
    host = gathered.batch
    batch = len(host.tokens)
    cp_group = chunk.pg_collection.cp
    # The whole sequence is a flattened [seq, batch], and the host's order is [batch, seq / CP].
    rows = (gathered.own_places * batch + torch.arange(batch)[:, None]).flatten()

    if returns in ("hidden_states", "values"):
        if chunk.config.sequence_parallel:
            # Every TP rank computes the host's whole loss from the result, so their gradients are not summed.
            hidden = gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=chunk.tp_group
            )
        if returns == "values":
            hidden = chunk.value_head(hidden)
        whole = gather_from_sequence_parallel_region(hidden.flatten(0, 1), group=cp_group)
        own = whole.index_select(0, host.to_device(rows)).unflatten(0, (batch, -1))
        return own[..., 0] if returns == "values" else own

    output_layer = chunk.output_layer
    weight = chunk.output_weight
    whole = gather_from_sequence_parallel_region(output_layer.flattened(hidden), group=cp_group)
    if returns == "logits":
        own = whole.index_select(0, host.to_device(rows))
        return output_layer.logits(own, weight, arguments.runtime_gather_output).unflatten(0, (batch, -1))

    labels = gathered.own_labels
    assert labels is not None
    if labels.max() >= chunk.architecture.vocab_size:
        raise UserError(f"The label {int(labels.max())} is outside the vocabulary of {chunk.architecture.vocab_size}.")
    supervised = (labels.flatten() >= 0).nonzero()[:, 0]
    supervised_hidden = whole.index_select(0, host.to_device(rows[supervised]))
    supervised_labels = host.to_device(labels.flatten()[supervised])
    if returns == "losses":
        results = output_layer.token_losses(supervised_hidden, weight, supervised_labels)
    else:
        temperatures = host.to_device(_temperatures(arguments.temperature, labels.shape, supervised))
        results = output_layer.log_probs_and_entropy(supervised_hidden, weight, supervised_labels, temperatures)
        if returns == "log_probs":
            results = results[0]
    zeros = results.new_zeros(*results.shape[:-1], labels.numel())
    return zeros.index_copy(-1, host.to_device(supervised), results).unflatten(-1, labels.shape)


def _temperatures(given: float | Tensor | None, shape: torch.Size, supervised: Tensor) -> Tensor:
    """Returns the temperature of each supervised token, on the host."""
    temperatures = torch.as_tensor(1.0 if given is None else given).to("cpu", torch.float32)
    if temperatures.dim() and temperatures.shape not in (shape, (shape[0], 1)):
        raise UserError(f"temperature is {list(temperatures.shape)}. It must be a number, [batch, 1] or {list(shape)}.")
    temperatures = temperatures.expand(shape).flatten()[supervised]
    if not (temperatures.isfinite() & (temperatures > 0)).all():
        raise UserError(f"temperature must be above 0 wherever there is a label, and is {temperatures.min():g}.")
    return temperatures
