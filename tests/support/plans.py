"""Runs to plan, and made-up costs for them."""

import json

from mcore_qwen35.config.cluster_section import DEVICES
from mcore_qwen35.planning.auto import costs_for_any_sizes
from mcore_qwen35.planning.costs.workload import Rows
from tests.support.tiny import text_config

ON_H100 = costs_for_any_sizes(None, DEVICES["h100"], Rows())


def weightless(folder, **options):
    """A tiny model's config, as a run's `model` section."""
    (folder / "config.json").write_text(json.dumps(text_config(**options)))
    return {"model": {"path": str(folder / "config.json"), "init": "random", "dtype": "float32", "backend": "torch"}}
