"""What the stand-ins ask of their arguments."""

from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.counts import source_line
from mcore_qwen35.planner.virtual_gpu.device_tensors import VirtualGpuError

_DTYPES = {
    "kByte": torch.uint8,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
}


class NoStandInError(NotImplementedError):
    """A GPU may well run this, but the virtual GPU can't."""


def torch_dtype(dtype: Any) -> torch.dtype:
    """Returns torch's name for one of Transformer Engine's dtypes."""
    return _DTYPES[dtype.name]


def require(condition: object, rule: str) -> None:
    """States a rule that the real kernel checks, or relies on."""
    if not condition:
        raise VirtualGpuError(f"{rule}, at {source_line()}.")


def require_contiguous(*tensors: Tensor) -> None:
    require(all(tensor.is_contiguous() for tensor in tensors), "The kernel ignores strides, and a tensor has gaps")


def refuse(**arguments: Any) -> None:
    """Raises if any of these arguments asks for something, since the stand-in would not carry it out."""
    for name, value in arguments.items():
        is_used = value.numel() > 0 if isinstance(value, Tensor) else bool(value)
        if is_used:
            raise NoStandInError(f"The virtual GPU has no stand-in for the argument `{name}`, at {source_line()}.")
