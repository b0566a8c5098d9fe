"""Attention of the MTP head's later steps, as serving engines run them, for all rows at once.

Row t of a later step sees the first step's rows up to t, and row t of each step since. The second part is a softmax
over a few keys of the row's own. It enters an ordinary causal attention as one more key, a sink that stands before
each document: spare channels of the query give the sink that softmax's log-sum, and a spare channel of the output
tells what weight it got. So no mask is built, and any fused attention kernel will do.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.norm import upcast

_SPARE = 8  # fused kernels want a multiple of 8 channels


def draft_attention(
    query: Tensor, chain: Sequence[tuple[Tensor, Tensor]], documents: Documents | None = None, dropout: float = 0.0
) -> Tensor:
    """Returns the [seq, batch, heads, dim] attention output of a draft step after the first.

    Args:
        query: This step's [seq, batch, heads, dim] queries.
        chain: The keys and values of each step so far, this one included. They may have fewer heads.
        documents: The documents of a packed sequence.
        dropout: The dropout of the attention weights.
    """
    dim = query.shape[-1]
    first_key, first_value = chain[0]
    later_steps = chain[1:]

    # Each row's softmax over its own keys of the later steps.
    key_heads = first_key.shape[2]
    grouped_query = upcast(query).unflatten(2, (key_heads, -1))
    own_keys = upcast(torch.stack([key for key, _ in later_steps], dim=-2))
    own_values = upcast(torch.stack([value for _, value in later_steps], dim=-2))
    scores = grouped_query @ own_keys.mT * dim**-0.5
    own_output = (scores.softmax(-1) @ own_values).flatten(2, 3)

    # The log-sum takes two of the query's spare channels, since bf16 would round it too coarsely in one.
    log_sum = scores.logsumexp(-1, keepdim=True).flatten(2, 3) * dim**0.5
    log_sum_high = log_sum.to(query.dtype)
    log_sum_low = (log_sum - log_sum_high).to(query.dtype)
    query = F.pad(torch.cat([query, log_sum_high, log_sum_low], dim=-1), (0, _SPARE - 2))
    key = F.pad(first_key, (0, _SPARE))
    value = F.pad(first_value, (0, _SPARE))

    lengths = list(documents.lengths) if documents else len(query)
    by_document = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    output = torch.cat([_attend_with_sink(q, k, v, dropout) for q, k, v in by_document])
    first_step_output = output[..., :dim]
    sink_weight = output[..., dim : dim + 1]
    return torch.addcmul(first_step_output, sink_weight, own_output.to(output.dtype))


def _attend_with_sink(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Causal attention over one document, behind a sink whose key and value are 1 in the spare channels, else 0."""
    dim = query.shape[-1] - _SPARE
    sink = F.pad(key.new_ones(1, *key.shape[1:3], _SPARE), (dim, 0))
    # The one fused GPU kernel that takes more than 256 channels has no grouped heads.
    heads_per_key = query.shape[2] // key.shape[2]
    key = torch.cat([sink, key]).repeat_interleave(heads_per_key, dim=2)
    value = torch.cat([sink, value]).repeat_interleave(heads_per_key, dim=2)
    query = torch.cat([query[:1], query])  # The sink needs a query too. Its output is dropped.

    # torch takes [batch, heads, seq, dim].
    query = query.permute(1, 2, 0, 3)
    key = key.permute(1, 2, 0, 3)
    value = value.permute(1, 2, 0, 3)
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=dim**-0.5)
    return output.permute(2, 0, 1, 3)[1:]
