"""Stands in for the operators that torch has only on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import NoStandInError, require


def _addmm_in_float32(
    total: Tensor,
    left: Tensor,
    right: Tensor,
    out_dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor,
) -> Tensor:
    require(left.dtype == right.dtype, "addmm's matrices differ in dtype")
    require(out_dtype == out.dtype == total.dtype == torch.float32, "addmm's sum is not in float32")
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def _attention_scores(query: Tensor, key: Tensor, bounds: Tensor) -> Tensor:
    """Returns the [heads, queries, keys] scores of causal attention inside each document."""
    at = torch.arange(len(query))
    document = torch.bucketize(at, bounds, right=True)
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * query.shape[-1] ** -0.5
    return scores.masked_fill((document[:, None] != document) | (at[:, None] < at), -torch.inf)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, key_bounds: Tensor, *numbers: float
) -> tuple[Tensor, ...]:
    longest, longest_key, dropout, is_causal, returns_mask = numbers
    if dropout or not is_causal or returns_mask or not torch.equal(bounds, key_bounds):
        raise NoStandInError("torch's flash attention has a stand-in only for causal self-attention over documents.")
    require(query.dtype == key.dtype == value.dtype and query.itemsize == 2, "flash attention takes fp16 or bf16")
    require(query.dim() == 3 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "flash attention's head size")
    require(bounds.dtype == torch.int32, "flash attention's cu_seqlens are not int32")
    require(min(longest, longest_key) >= bounds.diff().max(), "a document is longer than flash attention was told")
    scores = _attention_scores(query, key, bounds)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(value, query))
    return output.to(query.dtype).contiguous(), scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))


def _flash_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor, bounds: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    weights, grad = (_attention_scores(query, key, bounds) - log_sums[..., None]).exp(), grad.float()
    d_weights = torch.einsum("qhd,khd->hqk", grad, _for_each_head(value, query))
    d_scores = weights * (d_weights - (grad * output).sum(-1).T[..., None]) * query.shape[-1] ** -0.5
    d_key, d_value = (
        torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (key.shape[1], -1)).sum(2)
        for left, right in ((d_scores, query.float()), (weights, grad))
    )
    d_query = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(key, query))
    return tuple(x.to(query.dtype) for x in (d_query, d_key, d_value))


GPU_ONLY: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.addmm.dtype_out: _addmm_in_float32,
    torch.ops.aten._flash_attention_forward.default: _flash_attention,
    torch.ops.aten._flash_attention_backward.default: _flash_attention_backward,
}
