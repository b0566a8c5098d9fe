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
    """The query is [seq, batch, heads, dim]. `chain` holds the keys and values of the steps so far."""
    dim, (first_key, first_value), later = query.shape[-1], chain[0], chain[1:]
    grouped = upcast(query).unflatten(2, (first_key.shape[2], -1))
    own_keys, own_values = (upcast(torch.stack(parts, dim=-2)) for parts in zip(*later, strict=True))
    scores = grouped @ own_keys.mT * dim**-0.5
    own = (scores.softmax(-1) @ own_values).flatten(2, 3)

    # In two channels, since bf16 would round a log-sum too coarsely.
    log_sum = scores.logsumexp(-1, keepdim=True).flatten(2, 3) * dim**0.5
    coarse = log_sum.to(query.dtype)
    query = F.pad(torch.cat([query, coarse, (log_sum - coarse).to(query.dtype)], dim=-1), (0, _SPARE - 2))
    parts = (query, F.pad(first_key, (0, _SPARE)), F.pad(first_value, (0, _SPARE)))
    pieces = (x.split(list(documents.lengths) if documents else len(x)) for x in parts)
    output = torch.cat([_behind_a_sink(q, k, v, dropout) for q, k, v in zip(*pieces, strict=True)])
    return torch.addcmul(output[..., :dim], output[..., dim : dim + 1], own.to(output.dtype))


def _behind_a_sink(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    dim = query.shape[-1] - _SPARE
    sink = F.pad(key.new_ones(1, *key.shape[1:3], _SPARE), (dim, 0))
    # The one fused GPU kernel that takes more than 256 channels has no grouped heads.
    key, value = (torch.cat([sink, x]).repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (x.permute(1, 2, 0, 3) for x in (torch.cat([query[:1], query]), key, value))
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=dim**-0.5)
    return output.permute(2, 0, 1, 3)[1:]
