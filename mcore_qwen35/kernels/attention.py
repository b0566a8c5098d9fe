"""Causal attention with torch's own kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents


def causal_attention(query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, dropout: float) -> Tensor:
    """Takes and returns [seq, batch, heads, dim]. The keys and values may have fewer heads.

    With `documents`, the batch is one packed sequence, and a token attends only to its own document.
    """
    if documents is None:
        return _unpacked_attention(query, key, value, dropout)
    if has_flash_kernel(query.dtype, query.shape[-1], query.device) and not dropout:
        return _varlen_flash_attention(query, key, value, documents)
    lengths = list(documents.lengths)
    by_document = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    return torch.cat([_unpacked_attention(q, k, v, dropout) for q, k, v in by_document])


def _unpacked_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    # torch takes [batch, heads, seq, dim].
    query = query.permute(1, 2, 0, 3)
    key = key.permute(1, 2, 0, 3)
    value = value.permute(1, 2, 0, 3)
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=True)
    return output.permute(2, 0, 1, 3)


def _varlen_flash_attention(query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
    """Calls the operator behind `torch.nn.attention.varlen`, whose own arguments differ between releases."""
    longest = max(documents.lengths)
    output, *_ = torch.ops.aten._flash_attention_forward(
        query[:, 0].contiguous(),
        key[:, 0].contiguous(),
        value[:, 0].contiguous(),
        documents.bounds,  # cum_seq_q
        documents.bounds,  # cum_seq_k
        longest,  # max_q
        longest,  # max_k
        0.0,  # dropout_p
        True,  # is_causal
        False,  # return_debug_mask
    )
    return output[:, None]


def has_flash_kernel(dtype: torch.dtype, head_size: int, device: torch.device) -> bool:
    """Returns whether torch's FlashAttention can train with heads of this dtype and size on this device."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    if head_size % 8 != 0 or head_size > 256:
        return False
    # Its backward pass for heads of 256 needs the shared memory of an A100, a Hopper or a B200 or B300.
    return torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3))
