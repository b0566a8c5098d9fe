"""What differs between the releases of `megatron.training`, which megatron-core's wheel holds from 0.19."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mcore_qwen35.compat.versions import VERSION
from mcore_qwen35.errors import UserError

_MINOR = VERSION.release[:2]
_SCRIPT_SETS_RUN_CONFIG = _MINOR >= (0, 20)
# From then on the run's config describes the model and the data, even beside a model provider.
_RUN_CONFIG_IS_WHOLE = _MINOR >= (0, 21)


def require_training_package() -> None:
    if _MINOR < (0, 19) or find_spec("megatron.training") is None:
        raise UserError(f"Megatron-LM's trainer comes with megatron-core 0.19 and later, and this is {VERSION}.")


def options_by_group(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.Action]]:
    """Yields each option with its group's title. argparse has no public way to list them."""
    for group in parser._action_groups:
        for action in group._group_actions:
            yield group.title or "", action


def use_the_wheels_dataset_helpers() -> None:
    """Megatron-LM runs `make` in its own package at start-up. The wheel has the built helpers, and no Makefile."""
    from megatron.core.datasets import utils

    if not Path(utils.__file__).with_name("Makefile").exists():
        utils.compile_helpers = lambda: None


def start_run_config(args: argparse.Namespace) -> Any:
    """Returns the container that `pretrain` takes, made so that `pretrain` calls the model provider."""
    from megatron.training import argument_utils, global_vars

    if _RUN_CONFIG_IS_WHOLE:
        model = argument_utils.gpt_config_from_args(args)
        data = argument_utils.gpt_data_config_from_args(args)
        container = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    else:
        container = argument_utils.pretrain_cfg_container_from_args(args)
        container.model = None
    if _SCRIPT_SETS_RUN_CONFIG:
        global_vars.set_run_config(container)
        if not _RUN_CONFIG_IS_WHOLE:
            global_vars.initialize_runtime_services(args, training=True)
    return container


def build_datasets(sample_counts: list[int], is_built_here: Callable[[], bool]) -> Any:
    """Returns Megatron's training, validation and test sets, as its flags describe them."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.training import get_args, global_vars

    if _RUN_CONFIG_IS_WHOLE:
        dataset_class, config, _ = global_vars.get_run_config().data.builder_inputs()
    else:
        dataset_class, config = _dataset_inputs(get_args())
    return BlendedMegatronDatasetBuilder(dataset_class, sample_counts, is_built_here, config).build()


def _dataset_inputs(args: argparse.Namespace) -> tuple[type, Any]:
    """Before 0.21, only `pretrain_gpt.py` turns the flags into a dataset's config, and the wheel lacks that script."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
    from megatron.training import get_tokenizer
    from megatron.training.datasets.sft_dataset import SFTDataset
    from megatron.training.utils import get_blend_and_blend_per_split

    names = [field.name for field in dataclasses.fields(GPTDatasetConfig) if field.init]
    values = {name: getattr(args, name) for name in names if hasattr(args, name)}
    values["blend"], values["blend_per_split"] = get_blend_and_blend_per_split(args)
    values |= {
        "random_seed": args.seed,
        "sequence_length": args.seq_length,
        "path_to_cache": args.data_cache_path,
        "tokenizer": get_tokenizer(),
        "create_attention_mask": False,
        "fast_cache_load": args.dataloader_fast_cache_load,
        "defer_npy_index_mmap": args.dataloader_defer_npy_index_mmap,
        "sequence_parallel_size": args.tensor_model_parallel_size if args.sequence_parallel else 0,
        "inter_document_masking": args.dataloader_inter_document_masking,
    }
    if args.per_dataset_sequences_path:
        values["sequences_per_dataset"] = json.loads(Path(args.per_dataset_sequences_path).read_text())
    dataset_class = SFTDataset if args.sft else MockGPTDataset if args.mock_data else GPTDataset
    return dataset_class, GPTDatasetConfig(**values)
