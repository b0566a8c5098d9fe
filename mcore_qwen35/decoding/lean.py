"""Takes what only training needs out of a stage's linear layers and norms.

A round has few tokens, so its time goes to calls and not to arithmetic. Each of Megatron's linear layers makes three
through autograd, for gradients that decoding never takes.
"""

from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from mcore_qwen35.model.torch_modules import NormColumnLinear, RMSNorm


def make_lean(stage: nn.Module, eps: float) -> None:
    """Call it once the weights are loaded."""
    for module in stage.modules():
        if isinstance(module, RMSNorm):
            vars(module).update(forward=partial(_normed, 1 + module.weight.float(), eps))
        elif isinstance(module, NormColumnLinear):
            norm = partial(_normed, 1 + module.layer_norm_weight.float(), eps)
            vars(module).update(forward=partial(_linear, module.weight, norm, None))
        elif isinstance(module, ColumnParallelLinear | RowParallelLinear):
            is_summed = isinstance(module, RowParallelLinear) and module.tp_group.size() > 1
            vars(module).update(forward=partial(_linear, module.weight, None, module.tp_group if is_summed else None))


def _normed(scale: Tensor, eps: float, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)


def _linear(weight: Tensor, norm: Any, summed_over: Any, x: Tensor) -> tuple[Tensor, None]:
    output = F.linear(norm(x) if norm else x, weight)
    if summed_over:
        dist.all_reduce(output, group=summed_over)
    return output, None
