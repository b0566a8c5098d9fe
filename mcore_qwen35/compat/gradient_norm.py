"""Megatron's gradient norm and clipping where neither Transformer Engine nor apex gives it their kernels."""

from typing import Any

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads
from torch import Tensor


def _l2_norm(chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    norm = torch.nn.utils.get_total_norm(tensor_lists[0], foreach=True)
    return norm.float().view(1), None


def _scale(chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], scale: float) -> None:
    if tensor_lists[0]:
        torch._foreach_mul_(tensor_lists[0], scale)


def use_torch_for_gradient_norm() -> None:
    """Replaces Megatron's fallbacks for the norm and the clipping, if it uses them, with torch's foreach kernels.

    The fallbacks wait for the GPU once for each parameter, and scale each gradient through a copy.
    """
    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        vars(clip_grads).update(l2_norm_impl=_l2_norm, multi_tensor_scale_impl=_scale)
