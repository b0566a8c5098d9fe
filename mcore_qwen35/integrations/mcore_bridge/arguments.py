"""Patches of ms-swift: two refuse arguments that would train wrongly, and one keeps the plugin out of checkpoints."""

import copy
import functools
from pathlib import Path
from typing import Any

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from swift.arguments import BaseArguments
from swift.megatron.arguments import MegatronArguments
from swift.megatron.trainers.base import BaseMegatronTrainer
from swift.utils import json_parse_to_dict

from mcore_qwen35.errors import UserError
from mcore_qwen35.integrations.mcore_bridge.placement import refusal, split_placement


def _check_backend(args: Any) -> None:
    if args.bridge_backend == "mcore-bridge":
        return
    settings = vars(args) | json_parse_to_dict(args.megatron_extra_kwargs)
    written = settings["pipeline_model_parallel_layout"]
    if written is None:
        return
    parsed = PipelineParallelLayerLayout(written, settings["pipeline_model_parallel_size"])
    # Megatron Bridge may take mtp_num_layers from the checkpoint, so an m is enough.
    has_head = settings["mtp_num_layers"] or LayerType.mtp in parsed.flatten_layout
    last_stage = parsed.layout[-1][-1]
    if has_head and LayerType.decoder not in last_stage:
        raise UserError(
            f'pipeline_model_parallel_layout "{written}": --bridge_backend {args.bridge_backend} builds the model '
            "without mcore-qwen35's plugin. Use --bridge_backend mcore-bridge, or keep the final decoder layer, "
            "m and L on one stage, as in ...tmL."
        )


@functools.cache
def guard_backend() -> None:
    """Refuses a layout that needs the plugin together with a --bridge_backend that bypasses it."""
    check = MegatronArguments._check_bridge_backend

    @functools.wraps(check)
    def check_layout_first(args: Any) -> None:
        _check_backend(args)
        check(args)

    MegatronArguments._check_bridge_backend = check_layout_first


@functools.cache
def guard_new_tokens() -> None:
    """Refuses --new_special_tokens where it would leave the copies of the embedding unequal.

    ms-swift draws the new tokens' rows on each stage separately, after the copies were made equal.
    """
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


@functools.cache
def keep_out_of_checkpoints(plugin: Path) -> None:
    """Leaves the plugin's path out of a checkpoint's args.json.

    `swift infer` imports the plugins that the file names, and stops at a path that is missing.
    """
    save = BaseArguments.save_args

    @functools.wraps(save)
    def save_without_plugin(args: Any, output_dir: str | None = None) -> None:
        saved = copy.copy(args)
        saved.external_plugins = [
            path for path in args.external_plugins if Path(path).expanduser().resolve() != plugin.resolve()
        ]
        save(saved, output_dir)

    BaseArguments.save_args = save_without_plugin
