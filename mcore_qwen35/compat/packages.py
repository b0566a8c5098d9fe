"""The optional GPU packages: which are here, and which backend follows."""

import importlib.util
import sys
from typing import Any, Literal

from mcore_qwen35.errors import UserError

Backend = Literal["transformer_engine", "torch"]

INSTALL_GPU_EXTRA = "install this project's `gpu` extra, or use NVIDIA's PyTorch container (see docs/install.md)"
INSTALL_APEX = (
    "build NVIDIA's apex from its source with its CUDA extensions, or use NVIDIA's PyTorch container "
    "(see docs/install.md). The package named apex on the package index is another project"
)


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def has_apex() -> bool:
    return is_installed("fused_weight_gradient_mlp_cuda")


def choose_backend(asked: str, device_type: str) -> Backend:
    """On the meta device nothing runs, so Transformer Engine needs no GPU there."""
    usable = device_type != "cpu" and is_installed("transformer_engine")
    if asked == "transformer_engine" and not usable:
        need = "a GPU, and this process sees none" if device_type == "cpu" else "Transformer Engine, which is absent"
        raise UserError(
            f"model.backend: transformer_engine needs {need}. On a GPU machine, {INSTALL_GPU_EXTRA}. "
            "Or set model.backend: torch."
        )
    return "transformer_engine" if usable and asked != "torch" else "torch"


def uses_flash_linear(config: Any, device_type: str) -> bool:
    """flash-linear-attention's kernels are built for bf16, and their backward passes are not deterministic."""
    return device_type == "cuda" and config.bf16 and not config.deterministic_mode and is_installed("fla")
