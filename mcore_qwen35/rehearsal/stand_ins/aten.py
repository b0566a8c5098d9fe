"""Stands in for the operators that torch has only on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.rehearsal.stand_ins.arguments import require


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


GPU_ONLY: dict[Any, Callable[..., Any]] = {torch.ops.aten.addmm.dtype_out: _addmm_in_float32}
