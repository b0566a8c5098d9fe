"""The output projection and cross-entropy in one, a few tokens at a time, so that the logits are never all held.

The loss is a weighted sum, so each block's gradients are known as soon as its logits are. They are taken then:
three matrix products in all, where recomputing the logits in the backward pass would make four.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.norm import widened

# Each block reads and writes the whole weight gradient, so a GPU needs larger blocks than a CPU to stay compute-bound.
_BLOCK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_MIN_BLOCK_TOKENS = 128


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scales: Tensor,
    group: dist.ProcessGroup | None = None,
    apex: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `sum(scales * losses)`, which is differentiable, and the [tokens] losses, which are not.

    hidden: [tokens, hidden], supervised tokens only. weight: [vocabulary, hidden], or this rank's equal share of
    its rows in `group`; the gradient of `hidden` is then this rank's part of a sum. `apex` adds up the weight
    gradient with apex's fused kernel.
    """
    group = group if group is not None and group.size() > 1 else None
    return _LinearCrossEntropy.apply(hidden, weight, targets, scales, group, apex, torch.is_grad_enabled())


def _add_weight_gradient(total: Tensor, d_logits: Tensor, hidden: Tensor, apex: bool) -> None:
    if total.dtype == hidden.dtype:
        total.addmm_(d_logits.T, hidden)
    elif apex:
        import fused_weight_gradient_mlp_cuda

        fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(hidden, d_logits, total)
    else:
        total.add_(d_logits.T @ hidden)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scales: Tensor,
        group: dist.ProcessGroup | None,
        apex: bool,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        tokens, vocabulary = len(hidden), len(weight)
        wide = torch.promote_types(hidden.dtype, torch.float32)
        d_hidden = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        d_weight = torch.zeros_like(weight, dtype=wide) if training and ctx.needs_input_grad[1] else None
        local = (targets - (group.rank() * vocabulary if group else 0))[:, None]
        is_mine = ((local >= 0) & (local < vocabulary)).to(wide)
        local = local.clamp(0, vocabulary - 1)
        losses = hidden.new_empty(tokens, dtype=wide)
        size = max(_MIN_BLOCK_TOKENS, _BLOCK_LOGITS.get(hidden.device.type, 0) // vocabulary)
        buffer = hidden.new_empty(min(size, tokens), vocabulary)

        for start in range(0, tokens, size):
            rows = slice(start, start + size)
            narrow = torch.mm(hidden[rows], weight.T, out=buffer[: min(size, tokens - start)])
            logits = widened(narrow)
            peak = logits.amax(-1, keepdim=True)
            if group:
                dist.all_reduce(peak, dist.ReduceOp.MAX, group)
            picked = logits.sub_(peak).gather(1, local[rows]) * is_mine[rows]
            sums = torch.stack([logits.exp_().sum(-1, keepdim=True), picked])
            if group:
                dist.all_reduce(sums, group=group)
            total, picked = sums
            losses[rows] = (total.log() - picked)[:, 0]
            if d_hidden is None and d_weight is None:
                continue
            # The logits' gradient is scale * (exp - total * one_hot) / total. The factor goes on the narrow side.
            factor = scales[rows, None] / total
            narrow.copy_(logits.scatter_add_(1, local[rows], -total * is_mine[rows]))
            if d_hidden is not None:
                torch.mm(narrow, weight, out=d_hidden[rows]).mul_(factor)
            if d_weight is not None:
                _add_weight_gradient(d_weight, narrow, (hidden[rows] * factor).to(hidden.dtype), apex)

        ctx.gradients, ctx.dtype = (d_hidden, d_weight), weight.dtype
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Taken off ctx, since they are scaled in place: a second backward pass fails instead of scaling them twice.
        gradients = ctx.gradients
        del ctx.gradients
        scaled = (None if gradient is None else gradient.mul_(d_total).to(ctx.dtype) for gradient in gradients)
        return *scaled, None, None, None, None, None
