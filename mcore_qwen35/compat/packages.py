"""The optional GPU packages: which are here, and which backend follows."""

import importlib.util
import sys
from typing import Any, Literal

from mcore_qwen35.errors import SettingError

Backend = Literal["transformer_engine", "torch"]

INSTALL_GPU_EXTRA = "install this project's `gpu` extra, or use NVIDIA's PyTorch container (see docs/install.md)"
INSTALL_APEX = (
    "build NVIDIA's apex from its source with its CUDA extensions, or use NVIDIA's PyTorch container "
    "(see docs/install.md). The package named apex on the package index is another project"
)


def is_installed(package: str) -> bool:
    """Returns whether a package can be imported, without importing it. One that `setup` has hidden can't."""
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def has_apex() -> bool:
    """Returns whether apex's CUDA extension for gradient accumulation fusion is installed."""
    return is_installed("fused_weight_gradient_mlp_cuda")


def has_hybrid_ep() -> bool:
    """Returns whether the DeepEP that Megatron found is of its `hybrid-ep` branch."""
    from megatron.core.transformer.moe import fused_a2a

    return bool(fused_a2a.HAVE_HYBRIDEP)


def has_grouped_gemm_on_device() -> bool:
    """Returns whether Transformer Engine's experts can take their token counts from this GPU's memory."""
    import torch
    from transformer_engine.pytorch.module import grouped_linear

    is_supported = getattr(grouped_linear, "is_module_grouped_tensor_path_supported", None)
    return bool(is_supported and is_supported(None, torch.bfloat16))


def choose_backend(asked: str, device_type: str) -> Backend:
    """Returns the backend to build with.

    Args:
        asked: `auto`, `transformer_engine` or `torch`.
        device_type: `cuda`, `cpu` or `meta`. On the meta device nothing runs, so Transformer Engine needs no GPU.
    """
    usable = device_type != "cpu" and is_installed("transformer_engine")
    if asked == "transformer_engine" and not usable:
        need = "a GPU, and this process sees none" if device_type == "cpu" else "Transformer Engine, which is absent"
        raise SettingError(
            "{backend_is}transformer_engine needs {need}. On a GPU machine, {install}. Or set {backend_is}torch.",
            need=need,
            install=INSTALL_GPU_EXTRA,
        )
    return "transformer_engine" if usable and asked != "torch" else "torch"


def allows_flash_linear(config: Any) -> bool:
    """flash-linear-attention's kernels are for bf16, and are not deterministic."""
    return bool(config.bf16) and not config.deterministic_mode


def uses_flash_linear(config: Any, device_type: str) -> bool:
    """Returns whether GDN runs flash-linear-attention's kernels."""
    return device_type == "cuda" and allows_flash_linear(config) and is_installed("fla")
