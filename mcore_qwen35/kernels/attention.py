"""Causal attention with torch's own kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents


def causal_attention(query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, dropout: float) -> Tensor:
    """Takes and returns [seq, batch, heads, dim]. The keys and values may have fewer heads."""
    if documents is None:
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=True)
        return output.permute(2, 0, 1, 3)
    if has_flash_kernel(query.dtype, query.shape[-1], query.device) and not dropout:
        # This is the operator behind `torch.nn.attention.varlen`, whose own arguments differ between releases.
        bounds, longest = (documents.bounds,) * 2, (max(documents.lengths),) * 2
        rows = (x[:, 0].contiguous() for x in (query, key, value))
        return torch.ops.aten._flash_attention_forward(*rows, *bounds, *longest, 0.0, True, False)[0][:, None]
    pieces = zip(*(x.split(list(documents.lengths)) for x in (query, key, value)), strict=True)
    return torch.cat([causal_attention(q, k, v, None, dropout) for q, k, v in pieces])


def has_flash_kernel(dtype: torch.dtype, head_size: int, device: torch.device) -> bool:
    """Its backward pass for heads of 256 needs the shared memory of an A100, a Hopper or a B200 or B300."""
    fits = device.type == "cuda" and dtype == torch.bfloat16 and head_size % 8 == 0 and head_size <= 256
    return fits and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3))
