"""The fused router, for a softmax over each token's chosen experts, and its balancing loss."""

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require, require_contiguous


def _topk_indices(scores: Tensor, topk: int) -> Tensor:
    require_contiguous(scores)
    require(0 < topk <= scores.shape[-1], "topk must be between 1 and the number of experts")
    forced = DEVICE.forced_routing(scores, topk) if DEVICE.forced_routing else None
    _, indices = forced or scores.topk(topk)
    return indices


def _as_mask(indices: Tensor, scores: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch():  # A hollow run needs its values too.
        return torch.zeros(scores.shape, dtype=torch.bool).scatter_(-1, indices.long(), True)


def _softmax_backward(probabilities: Tensor, grad: Tensor) -> Tensor:
    return probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))


def fused_topk_with_score_function_fwd(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: int = 0,
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    refuse(use_pre_softmax=use_pre_softmax, num_groups=num_groups, group_topk=group_topk, expert_bias=expert_bias)
    refuse(score_function=score_function != "softmax", routing_map_format=routing_map_format)
    indices = _topk_indices(logits, topk)
    routing_map = _as_mask(indices, logits)
    shares = logits.float().masked_fill(~routing_map, -torch.inf).softmax(-1)
    if topk_indices is not None:
        require(topk_indices.shape == indices.shape and topk_indices.is_contiguous(), "topk_indices is [tokens, topk]")
        with torch._C._DisableTorchDispatch():
            routing_map = topk_indices.copy_(indices)
    probs = shares * (scaling_factor or 1.0)
    return probs.to(logits.dtype), routing_map, shares


def fused_topk_with_score_function_bwd(
    routing_map: Tensor,
    intermediate_output: Tensor,
    grad_probs: Tensor,
    grad_logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    scaling_factor: float | None,
    score_function: str,
    use_dense_indices: bool = False,
    routing_map_format: int = 0,
) -> None:
    require_contiguous(grad_probs, grad_logits)
    if use_dense_indices:
        routing_map = _as_mask(routing_map, grad_probs)
    grad = grad_probs.float().masked_fill(~routing_map, 0) * (scaling_factor or 1.0)
    grad_logits.copy_(_softmax_backward(intermediate_output, grad))


def fused_score_for_moe_aux_loss_fwd(
    logits: Tensor, topk: int, score_function: str, routing_map_format: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    refuse(score_function=score_function != "softmax", routing_map_format=routing_map_format)
    scores = logits.float().softmax(-1)
    routing_map = _as_mask(_topk_indices(scores, topk), scores)
    return scores, routing_map, scores.clone()


def fused_score_for_moe_aux_loss_bwd(
    intermediate_output: Tensor, grad_scores: Tensor, grad_logits: Tensor, topk: int, score_function: str
) -> None:
    require_contiguous(grad_scores, grad_logits)
    grad_logits.copy_(_softmax_backward(intermediate_output, grad_scores))


def fused_moe_aux_loss_fwd_graph_safe(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: Tensor,
    num_experts: int,
    num_rows: int,
    num_cols: int,
    topk: int,
    coeff: float,
) -> tuple[Tensor, Tensor]:
    """The second result holds the loss's constant factor, for the backward pass."""
    require(total_num_tokens.numel() == 1, "total_num_tokens must be one number")
    require_contiguous(probs, tokens_per_expert)
    factor = num_experts * coeff / topk / total_num_tokens.float().reshape(()).square()
    probs_per_expert = probs.float().sum(0)
    loss = (probs_per_expert * tokens_per_expert).sum() * factor
    return loss.to(probs.dtype), factor.repeat(2)


def fused_moe_aux_loss_fwd(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int,
    num_experts: int,
    num_rows: int,
    num_cols: int,
    topk: int,
    coeff: float,
) -> tuple[Tensor, Tensor]:
    require(total_num_tokens > 0, "total_num_tokens must be greater than 0")
    return fused_moe_aux_loss_fwd_graph_safe(
        probs, tokens_per_expert, torch.tensor(total_num_tokens), num_experts, num_rows, num_cols, topk, coeff
    )


def fused_moe_aux_loss_bwd(
    Const_buf: Tensor, tokens_per_expert: Tensor, num_rows: int, num_cols: int, grad_aux_loss: Tensor
) -> Tensor:
    grad_of_a_row = Const_buf[0] * tokens_per_expert * grad_aux_loss
    return grad_of_a_row.to(grad_aux_loss.dtype).repeat(num_rows, 1)
