"""Transformer Engine's attention and grouped GEMM as functions, called as Megatron's modules call them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents


class NoAttentionKernelError(Exception):
    """None of Transformer Engine's attention kernels that are switched on takes these inputs on this GPU."""


def causal_attention(query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, dropout: float) -> Tensor:
    """Takes and returns [seq, batch, heads, dim]. The keys and values may have fewer heads."""
    try:
        return _attend(query, key, value, documents, dropout)
    except ValueError as error:
        if "attention backend" in str(error):
            raise NoAttentionKernelError(str(error)) from None
        raise


def _attend(query: Tensor, key: Tensor, value: Tensor, documents: Documents | None, dropout: float) -> Tensor:
    from transformer_engine.pytorch import DotProductAttention

    attention = DotProductAttention(
        query.shape[2],
        query.shape[3],
        num_gqa_groups=key.shape[2],
        attention_dropout=dropout,
        qkv_format="thd" if documents else "sbhd",
        attn_mask_type="padding_causal" if documents else "causal",
    )
    if documents is None:
        return attention(query, key, value).view_as(query)
    longest = max(documents.lengths)
    output = attention(
        query.squeeze(1),
        key.squeeze(1),
        value.squeeze(1),
        cu_seqlens_q=documents.bounds,
        cu_seqlens_kv=documents.bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )
    return output.view_as(query)


def grouped_linear(x: Tensor, counts: Sequence[int], weights: Tensor) -> Tensor:
    """Multiplies [tokens, in], of which expert e has `counts[e]`, by [experts, out, in] weights."""
    return _GroupedLinear.apply(x, list(counts), weights)


class _GroupedLinear(torch.autograd.Function):
    """The module owns its weights, and adds their gradients to `main_grad`. This hands them to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
        from transformer_engine.pytorch import GroupedLinear

        experts, rows, columns = weights.shape
        module = GroupedLinear(
            experts, columns, rows, bias=False, params_dtype=weights.dtype, fuse_wgrad_accumulation=True
        )
        ctx.parameters = [getattr(module, f"weight{expert}") for expert in range(experts)]
        for parameter, weight in zip(ctx.parameters, weights, strict=True):
            parameter.copy_(weight)
            parameter.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        ctx.x = x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.output = module(ctx.x, counts)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        ctx.output.backward(grad)
        return ctx.x.grad, None, torch.stack([parameter.main_grad for parameter in ctx.parameters])
