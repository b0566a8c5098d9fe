"""ms-swift's arguments: the backend that bypasses the plugin is refused, and checkpoints don't name the plugin."""

import copy
import functools
from pathlib import Path
from typing import Any

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from swift.arguments import BaseArguments
from swift.megatron.arguments import MegatronArguments
from swift.utils import json_parse_to_dict

from mcore_qwen35.errors import UserError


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
    if has_head and LayerType.decoder not in parsed.layout[-1][-1]:
        raise UserError(
            f'pipeline_model_parallel_layout "{written}": --bridge_backend {args.bridge_backend} builds the model '
            "without mcore-qwen35's plugin. Use --bridge_backend mcore-bridge, or keep the final decoder layer, "
            "m and L on one stage, as in ...tmL."
        )


@functools.cache
def guard_backend() -> None:
    check = MegatronArguments._check_bridge_backend

    @functools.wraps(check)
    def check_layout_first(args: Any) -> None:
        _check_backend(args)
        check(args)

    MegatronArguments._check_bridge_backend = check_layout_first


@functools.cache
def keep_out_of_checkpoints(plugin: Path) -> None:
    """`swift infer` imports the plugins that a checkpoint's args.json names, and stops at a path that is missing."""
    save = BaseArguments.save_args

    @functools.wraps(save)
    def save_without_plugin(args: Any, output_dir: str | None = None) -> None:
        saved = copy.copy(args)
        saved.external_plugins = [
            path for path in args.external_plugins if Path(path).expanduser().resolve() != plugin.resolve()
        ]
        save(saved, output_dir)

    BaseArguments.save_args = save_without_plugin
