"""FP8 with one scale for each tensor, under current and delayed scaling. Values are really rounded to 8 bits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformer_engine.pytorch.tensor.float8_tensor import (
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
    Float8TensorStorage,
)

from mcore_qwen35.planner.virtual_gpu.device_tensors import put_on_device
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import (
    NoStandInError,
    refuse,
    require,
    require_contiguous,
    torch_dtype,
)

_LARGEST = torch.finfo(torch.float32).max


def is_fp8(tensor: Any) -> bool:
    return isinstance(tensor, Float8TensorStorage)


def stored_values(tensor: Any, rowwise: bool) -> Tensor:
    """Returns an FP8 tensor's values in fp32, from its data or from its transpose. Hopper needs the right one."""
    if rowwise:
        require(tensor._data is not None, "An FP8 tensor lacks its row-wise data")
        require_contiguous(tensor._data)
        bits = tensor._data
    else:
        require(tensor._transpose is not None and not tensor._transpose_invalid, "An FP8 tensor lacks its transpose")
        require_contiguous(tensor._transpose)
        bits = tensor._transpose.movedim(0, -1)
    return bits.view(torch_dtype(tensor._fp8_dtype)).float() * tensor._scale_inv


def _create(quantizer: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    if type(quantizer) not in (Float8Quantizer, Float8CurrentScalingQuantizer):
        raise NoStandInError(
            f"The virtual GPU has no stand-in for {type(quantizer).__name__}. "
            "It has FP8's tensorwise and delayed recipes."
        )
    transposed = (shape[-1], *shape[:-1])
    parts = {
        "data": torch.empty(shape, dtype=torch.uint8) if quantizer.rowwise_usage else None,
        "data_transpose": torch.empty(transposed, dtype=torch.uint8) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": torch.empty(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(**parts, fake_dtype=dtype)
    return Float8Tensor(**parts, shape=shape, dtype=dtype, device=torch.device("cuda", torch.cuda.current_device()))


def _refit(output: Any, quantizer: Any, shape: tuple[int, ...]) -> None:
    """Gives an existing tensor the buffers that the quantizer's usages call for, and no others."""
    for name, is_needed, needed_shape in (
        ("_data", quantizer.rowwise_usage, shape),
        ("_transpose", quantizer.columnwise_usage, (shape[-1], *shape[:-1])),
    ):
        if not is_needed:
            setattr(output, name, None)
        elif getattr(output, name) is None:
            setattr(output, name, torch.empty(needed_shape, dtype=torch.uint8))
            put_on_device([getattr(output, name)])
    output._transpose_invalid = not quantizer.columnwise_usage
    output._fp8_dtype = quantizer.dtype


def _scale(values: Tensor, quantizer: Any) -> Tensor:
    amax = values.abs().amax().view(1)
    if isinstance(quantizer, Float8Quantizer):
        quantizer.amax.copy_(torch.fmax(quantizer.amax, amax))
        return quantizer.scale
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    largest = torch.finfo(torch_dtype(quantizer.dtype)).max
    return _scale_for(amax, largest, quantizer.force_pow_2_scales, quantizer.amax_epsilon)


def _scale_for(amax: Tensor, largest: float, force_pow_2_scales: bool, epsilon: float) -> Tensor:
    amax = amax.clamp(min=epsilon)
    scale = (largest / amax).clamp(max=_LARGEST)
    if force_pow_2_scales:
        scale = torch.ldexp(torch.ones(1), torch.frexp(scale).exponent - 1)
    return scale.where(amax.isfinite() & (amax > 0), 1.0)


def compute_amax(input: Tensor, amax: Tensor) -> None:
    require(amax.dtype == torch.float32 and amax.numel() == 1, "amax must be one fp32 number")
    amax.copy_(input.abs().amax())


def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    max_fp8: float,
    force_pow_2_scales: bool,
    epsilon: float,
) -> None:
    for amax, scale, inverse in zip(*tensor_lists, strict=True):
        scale.copy_(_scale_for(amax, max_fp8, force_pow_2_scales, epsilon))
        inverse.copy_(1 / scale)


def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    if output is None:
        output = _create(quantizer, tuple(tensor.shape), tensor.dtype)
    else:
        _refit(output, quantizer, tuple(tensor.shape))
    if tensor.numel() and not (noop is not None and noop.item() == 1):
        dtype = torch_dtype(quantizer.dtype)
        scale = _scale(tensor.float(), quantizer)
        limit = torch.finfo(dtype).max  # The GPU's cast saturates, and torch's doesn't.
        bits = (tensor.float() * scale).clamp(-limit, limit).to(dtype).view(torch.uint8)
        output._scale_inv.copy_(1 / scale)
        if output._data is not None:
            output._data.copy_(bits)
        if output._transpose is not None:
            output._transpose.copy_(bits.movedim(-1, 0))
    return output


def dequantize(input: Any, otype: Any) -> Tensor:
    return stored_values(input, rowwise=True).to(torch_dtype(otype))


def create_empty_quantized_tensor(
    quantizer: Any, shape: list[int], dtype: torch.dtype, device: torch.device, pin_memory: bool
) -> Any:
    refuse(device=device.type != "cuda", pin_memory=pin_memory)
    return _create(quantizer, tuple(shape), dtype)


def split_quantize(
    tensor: Tensor, split_sections: list[int], quantizer_list: list[Any], disable_bulk_allocation: bool = False
) -> list[Any]:
    pieces = tensor[: sum(split_sections)].split(list(split_sections))
    return [quantize(piece, quantizer) for piece, quantizer in zip(pieces, quantizer_list, strict=True)]


def fp8_transpose(input: Tensor, dtype: Any, *, out: Tensor | None) -> Tensor:
    require_contiguous(input)
    transposed = input.movedim(-1, 0).clone(memory_format=torch.contiguous_format)
    return transposed if out is None else out.copy_(transposed.view_as(out))


def fused_amax_and_scale_update_after_reduction(
    amax_reduction_buffer: Tensor,
    amax_histories: list[Tensor],
    scales: list[Tensor],
    amax_compute_algo: str,
    fp8_dtype: Any,
    margin: float,
) -> None:
    """A history is [length, tensors], and its first row collects the next amax. An amax of zero changes nothing."""
    require(amax_compute_algo in ("max", "most_recent"), f"There is no amax algorithm {amax_compute_algo}")
    reduced = amax_reduction_buffer.split([len(scale) for scale in scales])
    for latest, history, scale in zip(reduced, amax_histories, scales, strict=True):
        latest = latest.where(latest != 0, history[0])
        rolled = torch.cat([history[1:], latest[None]])
        has_new_amax = latest != 0
        amax = rolled.amax(0).where(has_new_amax, 0.0) if amax_compute_algo == "max" else latest
        rolled[0] = 0
        history.copy_(rolled.where(has_new_amax, history))
        new_scale = torch.finfo(torch_dtype(fp8_dtype)).max * 2.0**-margin / amax
        is_usable = amax.isfinite() & (amax > 0)
        scale.copy_(new_scale.clamp(max=_LARGEST).where(is_usable, scale))


def _blocks_of_rows(
    input: Tensor, output: Tensor, input_rows: list[int], output_rows: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    require(input.dim() == output.dim() == 2, "Padding takes matrices")
    require_contiguous(input, output)
    return zip(input.split(list(input_rows)), output.split(list(output_rows)), strict=True)


def fused_multi_row_padding(
    input: Tensor, output: Tensor, input_row_list: list[int], padded_input_row_list: list[int]
) -> None:
    for rows, padded in _blocks_of_rows(input, output, input_row_list, padded_input_row_list):
        if len(rows):
            padded[: len(rows)] = rows
            padded[len(rows) :] = 0


def fused_multi_row_unpadding(
    input: Tensor, output: Tensor, input_row_list: list[int], unpadded_input_row_list: list[int]
) -> None:
    for padded, rows in _blocks_of_rows(input, output, input_row_list, unpadded_input_row_list):
        rows.copy_(padded[: len(rows)])
