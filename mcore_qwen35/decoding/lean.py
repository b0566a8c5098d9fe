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
        if forward := _lean_forward(module, eps):
            vars(module).update(forward=forward)


def _lean_forward(module: Any, eps: float) -> Any:
    if isinstance(module, RMSNorm):
        return partial(_normed, 1 + module.weight.float(), eps)
    if isinstance(module, NormColumnLinear):
        return partial(_linear, module.weight, partial(_normed, 1 + module.layer_norm_weight.float(), eps), None)
    if isinstance(module, RowParallelLinear) and module.tp_group.size() > 1:
        return partial(_linear, module.weight, None, module.tp_group)
    if isinstance(module, ColumnParallelLinear | RowParallelLinear):
        return partial(_linear, module.weight, None, None)
    return None


def _normed(scale: Tensor, eps: float, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)


def _linear(weight: Tensor, norm: Any, summed_over: Any, x: Tensor) -> tuple[Tensor, None]:
    output = F.linear(norm(x) if norm else x, weight)
    if summed_over:
        dist.all_reduce(output, group=summed_over)
    return output, None
