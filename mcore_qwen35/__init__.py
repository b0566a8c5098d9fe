"""Qwen3.5 and its multi-token-prediction head on Megatron-Core, under any pipeline layout."""

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement

__version__ = "0.1.0"
__all__ = ["Layout", "Placement", "UserError", "__version__"]
