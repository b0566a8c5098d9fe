"""Defaults that have changed. A run keeps those that it began with, so that an upgrade never changes what it learns."""

from typing import Any

from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint

CURRENT_DEFAULTS = 2  # the generation, which checkpoints record
# By generation: each key whose default differs from today's.
EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {
        "mtp.loss": "cross_entropy",
        "dflash.loss": "cross_entropy",
        "data.chat_template": None,
        "data.too_long": "truncate",
        "data.supervised_turns": "all",
        "data.drop_null_arguments": False,
    },
}


def generation_of(config: RunConfig) -> int:
    """Returns the generation of the run in `output.dir`, if that has trained, and otherwise today's."""
    checkpoint = newest_checkpoint(config.output.dir) if config.output.dir else None
    return checkpoint.manifest.defaults if checkpoint and checkpoint.manifest.iteration else CURRENT_DEFAULTS


def with_defaults(config: RunConfig, defaults: dict[str, Any]) -> RunConfig:
    """Gives these values to each `section.key` that the user has left out."""
    for name, value in defaults.items():
        section_name, _, key = name.partition(".")
        section = getattr(config, section_name)
        if key not in section.model_fields_set:
            config = config.model_copy(update={section_name: section.model_copy(update={key: value})})
    return config
