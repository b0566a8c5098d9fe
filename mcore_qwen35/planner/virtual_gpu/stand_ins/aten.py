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


def _attention_scores(query: Tensor, key: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Returns the [heads, queries, keys] scores of causal attention inside each document."""
    position = torch.arange(len(query))
    document = torch.bucketize(position, cu_seqlens, right=True)
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * query.shape[-1] ** -0.5
    is_in_another_document = document[:, None] != document
    is_in_the_future = position[:, None] < position
    return scores.masked_fill(is_in_another_document | is_in_the_future, -torch.inf)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeats the heads of keys or values for the query heads that share them, in fp32."""
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
) -> tuple[Tensor, ...]:
    if dropout or not is_causal or return_debug_mask or not torch.equal(cu_seqlens, cu_seqlens_k):
        raise NoStandInError("torch's flash attention has a stand-in only for causal self-attention over documents.")
    require(query.dtype == key.dtype == value.dtype and query.itemsize == 2, "flash attention takes fp16 or bf16")
    require(query.dim() == 3 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "flash attention's head size")
    require(cu_seqlens.dtype == torch.int32, "flash attention's cu_seqlens are not int32")
    max_seqlen = min(max_seqlen_q, max_seqlen_k)
    require(max_seqlen >= cu_seqlens.diff().max(), "a document is longer than flash attention was told")
    scores = _attention_scores(query, key, cu_seqlens)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(value, query))
    unused = [torch.empty(0) for _ in range(3)]  # dropout's random state, in two tensors, and the debug mask
    return output.to(query.dtype).contiguous(), scores.logsumexp(-1), *unused


def _flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    *_: Any,
) -> tuple[Tensor, ...]:
    def summed_over_groups(by_query_head: Tensor) -> Tensor:
        return by_query_head.unflatten(1, (key.shape[1], -1)).sum(2)

    weights = (_attention_scores(query, key, cu_seqlens) - logsumexp[..., None]).exp()
    grad = grad.float()
    d_weights = torch.einsum("qhd,khd->hqk", grad, _for_each_head(value, query))
    mean_d_weight = (grad * output).sum(-1).T[..., None]  # of each query, under its weights
    d_scores = weights * (d_weights - mean_d_weight) * query.shape[-1] ** -0.5
    d_key = summed_over_groups(torch.einsum("hqk,qhd->khd", d_scores, query.float()))
    d_value = summed_over_groups(torch.einsum("hqk,qhd->khd", weights, grad))
    d_query = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(key, query))
    return tuple(x.to(query.dtype) for x in (d_query, d_key, d_value))


GPU_ONLY: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.addmm.dtype_out: _addmm_in_float32,
    torch.ops.aten._flash_attention_forward.default: _flash_attention,
    torch.ops.aten._flash_attention_backward.default: _flash_attention_backward,
}
