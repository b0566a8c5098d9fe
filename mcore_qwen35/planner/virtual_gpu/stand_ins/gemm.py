"""cuBLAS's GEMMs. They are column-major, so in torch's terms D = op(B) op(A), where A is usually the weight."""

import math
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import on_indices
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require, require_contiguous, torch_dtype
from mcore_qwen35.planner.virtual_gpu.stand_ins.fp8 import is_fp8, quantize, stored_values


def _operand(tensor: Any, sums_over_columns: bool) -> Tensor:
    if not is_fp8(tensor):
        require_contiguous(tensor)
        return tensor.float()
    values = stored_values(tensor, rowwise=sums_over_columns)
    summed = values.shape[-1] if sums_over_columns else math.prod(values.shape[:-1])
    require(summed % 16 == 0, "An FP8 GEMM must sum over a multiple of 16 elements")
    return values


def _gemm(a: Any, transa: bool, b: Any, transb: bool) -> Tensor:
    """Returns op(B) op(A) in fp32."""
    require(is_fp8(a) == is_fp8(b) and (is_fp8(a) or a.dtype == b.dtype), "A GEMM's operands differ in dtype")
    right = _operand(a, transa).flatten(0, -2)
    left = _operand(b, not transb)
    if transb:
        left = left.flatten(0, -2).T
    if transa:
        right = right.T
    return left @ right


def _store(output: Tensor, result: Tensor, beta: float) -> Tensor:
    require_contiguous(output)
    require(output.shape == result.shape, f"A GEMM of {list(result.shape)} is stored in {list(output.shape)}")
    if beta:
        result = result + beta * output.float()
    return output.copy_(result)


def generic_gemm(
    A: Any,
    transA: bool,
    B: Any,
    transB: bool,
    D: Tensor | None,
    quantizer: Any,
    output_dtype: Any,
    bias: Tensor | None,
    bias_type: Any,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> list[Any]:
    refuse(bias=bias, gelu=gelu, gelu_in=gelu_in, D=is_fp8(D), quantizer=D is not None and quantizer)
    beta = float(accumulate) if beta is None else beta
    require(accumulate or not beta, "A GEMM has a beta but doesn't accumulate")

    def multiply() -> Any:
        result = alpha * _gemm(A, transA, B, transB)
        if D is None:
            require(not accumulate, "A GEMM accumulates into memory that was never written")
            dtype = A.dtype if output_dtype is None else torch_dtype(output_dtype)
            output = result.to(dtype)
            return output if quantizer is None else quantize(output, quantizer)
        require(output_dtype is None or torch_dtype(output_dtype) == D.dtype, "A GEMM's output has another dtype")
        return _store(D, result, beta)

    if comm_overlap is None:
        return [multiply(), None, None, extra_output]
    gathers = comm_type.name == "AG"
    refuse(extra_output=extra_output if gathers or bulk_overlap else None)
    output = comm_overlap.around(multiply, gathers, bulk_overlap, extra_output)
    return [output, None, None, extra_output]


def te_general_grouped_gemm(
    A: list[Any],
    transa: bool,
    B: list[Any],
    transb: bool,
    D: list[Tensor],
    D_type: Any,
    m_splits: list[int],
    bias: list[Tensor],
    bias_type: Any,
    single_output: bool,
    pre_gelu_out: list[Tensor],
    grad: bool,
    workspace: list[Tensor],
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    math_sm_count: int,
) -> list[Tensor]:
    """The operands' own shapes divide the output. The real one never reads `m_splits` either."""
    refuse(bias=any(map(torch.numel, bias)), pre_gelu_out=any(map(torch.numel, pre_gelu_out)), D=D is None)
    results = [_gemm(a, transa, b, transb) for a, b in zip(A, B, strict=True)]
    if single_output:
        require(D[0].dtype == torch_dtype(D_type), "A grouped GEMM's output has another dtype")
        rows = D[0].view(-1, results[0].shape[-1])
        D = list(rows.split([len(result) for result in results]))
    for output, result in zip(D, results, strict=True):
        _store(output, result, float(accumulate))
    return bias


def splits_to_offsets_multi(
    split_sizes: Tensor,
    device: torch.device,
    strides: list[int],
    include_leading_zero: list[bool],
    dtypes: list[torch.dtype],
    bulk_allocate: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    with on_indices():
        offsets = torch.cat([split_sizes.new_zeros(1), split_sizes.cumsum(0)])
        outputs = [
            (offsets[0 if has_zero else 1 :] * stride).to(dtype)
            for stride, has_zero, dtype in zip(strides, include_leading_zero, dtypes, strict=True)
        ]
        return split_sizes.long(), outputs


def _members_of(operand: Any) -> list[Tensor]:
    """Returns the matrices of a list, or of a GroupedTensor, whose memory may go on past its last one."""
    if isinstance(operand, list | tuple):
        return list(operand)
    refuse(quantizer=operand.quantizer)
    columns = operand.logical_shape[1]
    with on_indices():
        counts = operand.first_dims.tolist()
        starts = operand.tensor_offsets.tolist()
    return [
        operand.rowwise_data[start : start + count * columns].view(count, columns)
        for start, count in zip(starts, counts, strict=False)
    ]


def te_general_grouped_gemm_for_discrete_in(
    A: Any,
    transa: bool,
    B: Any,
    transb: bool,
    D: Any,
    bias: None,
    bias_scale: None,
    alpha: Tensor,
    beta: Tensor,
    workspace_setup: Tensor,
    workspace: Tensor,
    use_split_accumulator: bool,
    math_sm_count: int,
) -> Any:
    """The groups' sizes are on the device, so the host needn't know them."""
    refuse(bias=bias, bias_scale=bias_scale)
    for a, b, output in zip(_members_of(A), _members_of(B), _members_of(D), strict=True):
        result = alpha[0] * _gemm(a, transa, b, transb)
        _store(output, result + torch.where(beta[0] == 0, 0, beta[0] * output.float()), beta=0)
    return D


te_general_grouped_gemm_for_discrete_out = te_general_grouped_gemm_for_discrete_in
