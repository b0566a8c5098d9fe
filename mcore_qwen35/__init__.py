"""Qwen3.5 and its multi-token-prediction head on Megatron-Core, under any pipeline layout."""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement

if TYPE_CHECKING:
    from mcore_qwen35.bridge.bridge import Bridge
    from mcore_qwen35.bridge.description import ModelDescription
    from mcore_qwen35.compat.device import setup
    from mcore_qwen35.pipeline.objective import LossAccumulator

__version__ = "0.1.0"
__all__ = ["Bridge", "Layout", "LossAccumulator", "ModelDescription", "Placement", "UserError", "__version__", "setup"]

# They are imported on first use, since `plan` and `--help` do without torch.
_HOMES = {
    "Bridge": "bridge.bridge",
    "LossAccumulator": "pipeline.objective",
    "ModelDescription": "bridge.description",
    "setup": "compat.device",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with warnings.catch_warnings(action="ignore"):  # Megatron warns about each optional package that is absent.
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
