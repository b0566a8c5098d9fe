"""Pipeline layouts, and every question of which stage owns what."""

from mcore_qwen35.layout.layout import Layout
from mcore_qwen35.layout.placement import Placement, StagePlan

__all__ = ["Layout", "Placement", "StagePlan"]
