"""A training engine for verl. Its `verl.plugins` entry point is `plugin.py`."""

STRATEGY = "mcore_qwen35"  # the engine's name in verl's registry, and in the config line that selects it
