"""Weights as a release stores them, plain or quantised, read a box at a time.

A tensor's format is told from its own dtype and the scales beside it, since releases mix formats and their
exclusion lists are incomplete.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.tensor_files import StoredTensor

PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_METHODS = ("fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors")
_HOST = torch.device("cpu")
_FP4_BLOCK = 16
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_VALUES = (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES))  # by four-bit code
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
# They quantise activations and caches in serving, and say nothing of the weights.
_SERVING_SCALES = ("input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale", "q_scale")


class Weight(Protocol):
    """A Hugging Face tensor that can be read in boxes. Reading dequantises it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Box) -> Tensor: ...


def read_for(device: torch.device, weight: Weight, box: Box) -> Tensor:
    """Reads a box that is bound for `device`. A quantised weight is dequantised there, as a host takes far longer."""
    if isinstance(weight, _Fp8 | _Nvfp4):
        return weight.read(box, device)
    return weight.read(box)


def _scales_for(scales: StoredTensor, block: tuple[int, int], box: Box, device: torch.device) -> Tensor:
    """Returns each element's scale in a box of a matrix, which has one scale for each block."""
    block_of_row = torch.arange(box.offset[0], box.end[0]) // block[0]
    block_of_column = torch.arange(box.offset[1], box.end[1]) // block[1]
    top = int(block_of_row[0])
    left = int(block_of_column[0])
    height = int(block_of_row[-1]) - top + 1
    width = int(block_of_column[-1]) - left + 1
    needed = scales.read(Box((top, left), (height, width))).to(device).float()
    return needed[:, (block_of_column - left).to(device)][(block_of_row - top).to(device)]


@dataclass(frozen=True)
class _Fp8:
    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]  # the rows and columns that share a scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, box: Box, device: torch.device = _HOST) -> Tensor:
        values = self.values.read(box).to(device).float()
        return values.mul_(_scales_for(self.scales, self.block, box, device))


@dataclass(frozen=True)
class _Nvfp4:
    pairs: StoredTensor  # two values a byte, the low nibble first
    scales: StoredTensor  # one for each block of a row
    overall: StoredTensor  # one more scale, for the whole tensor
    divide: bool  # compressed-tensors stores the reciprocal of the overall scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[0], 2 * self.pairs.shape[1]

    def read(self, box: Box, device: torch.device = _HOST) -> Tensor:
        first_byte = box.offset[1] // 2
        end_byte = (box.end[1] + 1) // 2
        pairs = self.pairs.read(box.along(1, first_byte, end_byte - first_byte)).to(device).int()
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        skipped = box.offset[1] % 2  # The box may begin in the middle of a byte.
        codes = codes[:, skipped : skipped + box.shape[1]]
        values = torch.tensor(_FP4_VALUES, device=device)[codes]
        scales = _scales_for(self.scales, (1, _FP4_BLOCK), box, device)
        # A GPU would multiply by the reciprocal of a scalar on the host, which rounds otherwise than a division.
        overall = self.overall.read().to(device).float().reshape(())
        return values.mul_(scales / overall if self.divide else scales * overall)


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in _WEIGHT_SCALES + _SERVING_SCALES


def logical_name(name: str) -> str:
    """compressed-tensors renames a packed weight."""
    return name.removesuffix("_packed") if name.endswith(".weight_packed") else name


def open_weights(stored: Mapping[str, StoredTensor], quantization: Mapping[str, Any]) -> dict[str, Weight]:
    """Returns every tensor but the scales, by the name that it has in a plain checkpoint.

    Args:
        stored: A folder's tensors, from `list_tensors`.
        quantization: The `quantization_config` of its config.json, or an empty mapping.
    """
    method = quantization.get("quant_method", "fp8")
    if method not in _METHODS:
        raise UserError(
            f"The quantisation {method!r} is not supported; FP8 and NVFP4 are. Use such a release, or a plain one."
        )
    block = tuple(quantization.get("weight_block_size") or _block_structure(quantization) or (128, 128))
    return {
        logical_name(name): _open(logical_name(name), tensor, stored, block)
        for name, tensor in stored.items()
        if not is_scale(name)
    }


def _block_structure(quantization: Mapping[str, Any]) -> list[int] | None:
    """Returns the FP8 block's size from a config of compressed-tensors."""
    groups = quantization.get("config_groups") or {}
    for group in groups.values():
        weights = group.get("weights") or {}
        if weights.get("block_structure"):
            return weights["block_structure"]
    return None


def _open(name: str, tensor: StoredTensor, stored: Mapping[str, StoredTensor], block: tuple[int, ...]) -> Weight:
    module = name.removesuffix("weight")
    scales = {kind: stored[module + kind] for kind in _WEIGHT_SCALES if module + kind in stored}
    if tensor.dtype in PLAIN_DTYPES and not scales:
        return tensor
    quantised = _as_fp8(tensor, scales, block) or _as_nvfp4(tensor, scales)
    if quantised:
        return quantised
    found = ", ".join(f"{kind} {list(scale.shape)}" for kind, scale in scales.items()) or "no scale"
    raise UserError(
        f"The tensor {name} is {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} with {found}, "
        "which is no known quantisation. FP8 (e4m3 with a scale) and NVFP4 are supported."
    )


def _as_fp8(tensor: StoredTensor, scales: Mapping[str, StoredTensor], block: tuple[int, ...]) -> _Fp8 | None:
    if tensor.dtype != torch.float8_e4m3fn or len(tensor.shape) != 2 or len(scales) != 1:
        return None
    scale = scales.get("weight_scale_inv") or scales.get("weight_scale")
    if not scale or scale.dtype not in PLAIN_DTYPES or len(scale.shape) > 2:
        return None
    grid = (*scale.shape, 1, 1)[:2]  # A scalar or a vector, as a matrix.
    rows, columns = tensor.shape
    per_block = (block[0], block[-1])
    per_row = (1, columns)
    per_tensor = (rows, columns)
    for size in (per_block, per_row, per_tensor):
        if grid == (math.ceil(rows / size[0]), math.ceil(columns / size[1])):
            return _Fp8(tensor, StoredTensor(scale.path, scale.start, scale.dtype, grid), size)
    return None


def _as_nvfp4(tensor: StoredTensor, scales: Mapping[str, StoredTensor]) -> _Nvfp4 | None:
    if tensor.dtype != torch.uint8 or len(tensor.shape) != 2 or len(scales) != 2:
        return None
    scale = scales.get("weight_scale")
    overall = scales.get("weight_scale_2") or scales.get("weight_global_scale")
    if not scale or not overall:
        return None
    rows, bytes_per_row = tensor.shape
    grid = (rows, 2 * bytes_per_row / _FP4_BLOCK)  # No shape equals it if a row ends inside a block.
    if scale.dtype != torch.float8_e4m3fn or scale.shape != grid or overall.shape not in ((), (1,)):
        return None
    return _Nvfp4(tensor, scale, overall, divide="weight_global_scale" in scales)
