"""Runs to plan, and made-up costs for them."""

import json

from harness.tiny import text_config
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.trainer.config.cluster_section import DEVICES

ON_H100 = costs_for_any_sizes(None, DEVICES["h100"], Rows())


def weightless(folder, **options):
    """A tiny model's config, as a run's `model` section."""
    (folder / "config.json").write_text(json.dumps(text_config(**options)))
    return {"model": {"path": str(folder / "config.json"), "init": "random", "dtype": "float32", "backend": "torch"}}
