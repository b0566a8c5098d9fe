"""Refuses ms-swift's --new_special_tokens where it would leave the copies of the embedding unequal."""

import functools
from typing import Any

from swift.megatron.trainers.base import BaseMegatronTrainer

from mcore_qwen35.integrations.mcore_bridge.placement import refusal, split_placement


@functools.cache
def guard_new_tokens() -> None:
    """ms-swift draws the new tokens' rows on each stage apart, after the copies were made equal."""
    initialize = BaseMegatronTrainer._initialize_embedding

    @functools.wraps(initialize)
    def initialize_unless_copied(model: Any) -> None:
        config = model.config
        placement = split_placement(config)
        # A multimodal model's head is sent its embeddings, and never reads its copy.
        if placement and placement.replicas and (placement.tied_embeddings or not config.is_multimodal):
            raise refusal(
                config,
                "--new_special_tokens would give each stage's copy of the embedding other values for the new tokens. "
                "Add the tokens to the checkpoint first.",
            )
        initialize(model)

    BaseMegatronTrainer._initialize_embedding = staticmethod(initialize_unless_copied)
