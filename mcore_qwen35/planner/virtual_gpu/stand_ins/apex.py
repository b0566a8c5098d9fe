"""Stands in for apex's module `fused_weight_gradient_mlp_cuda`."""

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import as_kernel
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import require, require_contiguous


def _accumulate(input: Tensor, d_output: Tensor, d_weight: Tensor, dtype: torch.dtype) -> None:
    require_contiguous(input, d_output, d_weight)
    require(input.dtype == d_output.dtype and d_weight.dtype == dtype, "apex's weight gradient got another dtype")
    require(d_weight.shape == (d_output.shape[-1], input.shape[-1]), "apex's weight gradient got another shape")
    d_output_rows = d_output.flatten(0, -2).float()
    input_rows = input.flatten(0, -2).float()
    d_weight.copy_(d_weight.float().addmm(d_output_rows.T, input_rows))


def _accumulate_in_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    _accumulate(input, d_output, d_weight, torch.float32)


def _accumulate_in_16_bits(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    _accumulate(input, d_output, d_weight, input.dtype)


wgrad_gemm_accum_fp32 = as_kernel("wgrad_gemm_accum_fp32", _accumulate_in_fp32)
wgrad_gemm_accum_fp16 = as_kernel("wgrad_gemm_accum_fp16", _accumulate_in_16_bits)
