"""Weights as a release stores them, plain or quantised, read a box at a time.

Each tensor's own dtype and companions decide: releases mix formats, and their exclusion lists are incomplete.
"""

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
_FP4_BLOCK = 16
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
# They quantise activations and caches in serving, and say nothing of the weights.
_SERVING_SCALES = ("input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale", "q_scale")


class Weight(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Box) -> Tensor: ...


def _scales_for(scales: StoredTensor, block: tuple[int, int], box: Box) -> Tensor:
    """Returns each element's scale in a box of a matrix, from one scale a block."""
    rows, columns = (
        torch.arange(at, at + length) // size for at, length, size in zip(box.offset, box.shape, block, strict=True)
    )
    first = (int(rows[0]), int(columns[0]))
    needed = scales.read(Box(first, (int(rows[-1]) - first[0] + 1, int(columns[-1]) - first[1] + 1))).float()
    return needed[:, columns - first[1]][rows - first[0]]


@dataclass(frozen=True)
class _Fp8:
    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, box: Box) -> Tensor:
        return self.values.read(box).float().mul_(_scales_for(self.scales, self.block, box))


@dataclass(frozen=True)
class _Nvfp4:
    pairs: StoredTensor  # two values a byte, the low nibble first
    scales: StoredTensor
    overall: StoredTensor
    divide: bool  # compressed-tensors stores the reciprocal of the overall scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[0], 2 * self.pairs.shape[1]

    def read(self, box: Box) -> Tensor:
        start, stop = box.offset[1], box.offset[1] + box.shape[1]
        pairs = self.pairs.read(box.along(1, start // 2, (stop + 1) // 2 - start // 2)).int()
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, start % 2 :][:, : box.shape[1]]
        values = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)])[codes]
        scales, overall = _scales_for(self.scales, (1, _FP4_BLOCK), box), self.overall.read().float().reshape(())
        return values.mul_(scales / overall if self.divide else scales * overall)


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in _WEIGHT_SCALES + _SERVING_SCALES


def logical_name(name: str) -> str:
    """compressed-tensors renames a packed weight."""
    return name.removesuffix("_packed") if name.endswith(".weight_packed") else name


def open_weights(stored: Mapping[str, StoredTensor], quantization: Mapping[str, Any]) -> dict[str, Weight]:
    """Returns every tensor but the scales, by the name that it has in a plain checkpoint."""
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


def _block_structure(quantization: Mapping[str, Any]) -> Any:
    weights = (group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values())
    return next((found["block_structure"] for found in weights if found.get("block_structure")), None)


def _open(name: str, tensor: StoredTensor, stored: Mapping[str, StoredTensor], block: tuple[int, ...]) -> Weight:
    module = name.removesuffix("weight")
    scales = {kind: stored[module + kind] for kind in _WEIGHT_SCALES if module + kind in stored}
    if tensor.dtype in PLAIN_DTYPES and not scales:
        return tensor
    if len(tensor.shape) == 2 and len(scales) == 1 and tensor.dtype == torch.float8_e4m3fn:
        rows, columns = tensor.shape
        scale = scales.get("weight_scale_inv") or scales.get("weight_scale")
        # One scale a block, a row or the tensor.
        for size in ((block[0], block[-1]), (1, columns), (rows, columns)):
            grid = (-(-rows // size[0]), -(-columns // size[1]))
            if scale and scale.dtype in PLAIN_DTYPES and (*scale.shape, 1, 1)[:2] == grid and len(scale.shape) <= 2:
                return _Fp8(tensor, StoredTensor(scale.path, scale.start, scale.dtype, grid), size)
    if len(tensor.shape) == 2 and len(scales) == 2 and tensor.dtype == torch.uint8:
        scale, overall = scales.get("weight_scale"), scales.get("weight_scale_2") or scales.get("weight_global_scale")
        blocks = (tensor.shape[0], 2 * tensor.shape[1] / _FP4_BLOCK)
        if (
            scale
            and overall
            and (scale.dtype, scale.shape) == (torch.float8_e4m3fn, blocks)
            and overall.shape in ((), (1,))
        ):
            return _Nvfp4(tensor, scale, overall, divide="weight_global_scale" in scales)
    found = ", ".join(f"{kind} {list(scale.shape)}" for kind, scale in scales.items()) or "no scale"
    raise UserError(
        f"The tensor {name} is {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} with {found}, "
        "which is no known quantisation. FP8 (e4m3 with a scale) and NVFP4 are supported."
    )
