"""Runs one kernel and its reference on the same inputs, forward and backward."""

import importlib.metadata
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Limits on the relative L2 error. fp32's leaves room for TF32, which NVIDIA's containers turn on for every GEMM.
LIMITS = {torch.float32: 2**-8, torch.bfloat16: 2**-5}
_PACKAGES = (
    "torch",
    "triton",
    "flash-linear-attention",
    "flash-qla",
    "transformer-engine",
    "flash-attn",
    "megatron-core",
)


@dataclass(frozen=True)
class Comparison:
    """`kernel` and `reference` take the `inputs` in order, and return one tensor."""

    implementation: str  # whose kernel it is, as in "flash-linear-attention's"
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    inputs: dict[str, Tensor]


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Returns the L2 norm of the difference over that of `exact`. A NaN gives infinity, which is past any limit."""
    difference = (found.float() - exact.float()).norm()
    error = float(difference / (exact.float().norm() + 1e-30))
    return math.inf if math.isnan(error) else error


def errors_of(comparison: Comparison, backward: bool = True) -> dict[str, float]:
    """Returns the relative error of the kernel's output, and with `backward` that of each input's gradient."""
    inputs = comparison.inputs
    _poison_free_memory(inputs)
    found = _results(comparison.kernel, inputs, backward)
    exact = _results(comparison.reference, {name: tensor.float() for name, tensor in inputs.items()}, backward)
    return {name: relative_error(found[name], exact[name]) for name in exact}


def _poison_free_memory(inputs: dict[str, Tensor]) -> None:
    """The allocator hands these blocks out next, so a gradient that a kernel leaves unwritten is likely to be NaN."""
    blocks = [torch.full_like(tensor, torch.nan) for tensor in inputs.values()]
    blocks.clear()


def _results(function: Callable[..., Tensor], inputs: dict[str, Tensor], backward: bool) -> dict[str, Tensor]:
    leaves = [tensor.detach().requires_grad_(backward) for tensor in inputs.values()]
    output = function(*leaves)
    results = {"output": output.detach()}
    if backward:
        # bf16 holds these values exactly, so both sides get the same ones.
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        gradients = torch.autograd.grad(output, leaves, upstream.to(output.device, output.dtype))
        for name, gradient in zip(inputs, gradients, strict=True):
            results[f"gradient of {name}"] = gradient
    return results


def package_versions() -> dict[str, str | None]:
    """Returns the version of each package that a kernel's result can depend on, or None where it is absent."""
    versions: dict[str, str | None] = {}
    for name in _PACKAGES:
        package = next(iter(importlib.metadata.distributions(name=name)), None)
        versions[name] = package.version if package else None
    # Containers install Triton under another name.
    for name in importlib.metadata.packages_distributions().get("triton", ()):
        versions["triton"] = importlib.metadata.version(name)
    cudnn = torch.backends.cudnn.version()
    return versions | {"cuda": torch.version.cuda, "cudnn": str(cudnn) if cudnn else None}
