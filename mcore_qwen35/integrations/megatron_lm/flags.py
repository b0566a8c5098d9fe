"""Reads `pretrain_gpt.py`'s flags for a Hugging Face model. Each one that is given is honoured, or refused by name.

- A flag that describes the model takes its value from the model's config, and may only repeat that.
- A field of `TransformerConfig` goes to `Bridge.from_pretrained`, which checks it.
- Megatron-LM carries out the flags of its own trainer, except those listed here.
"""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.training.arguments import add_megatron_arguments

from mcore_qwen35.bridge.arguments import in_the_librarys_words
from mcore_qwen35.bridge.head_lookup import has_head
from mcore_qwen35.compat.megatron_lm import options_by_group
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture
from mcore_qwen35.model.config import architecture_fields
from mcore_qwen35.weights.sources.models import ModelSource, locate_model

_OUR_GROUP = "mcore-qwen35"
# The titles of the groups of flags that configure Megatron-LM's trainer, and not its model.
_TRAINERS_GROUPS = (
    _OUR_GROUP,
    "autoresume",
    "checkpointing",
    "data and dataloader",
    "dataloader",
    "distributed init",
    "experimental",
    "fault injector",
    "fault tolerance",
    "ft_package",
    "In-process restart",
    "learning rate and weight decay",
    "logging",
    "mixed precision",
    "msc",
    "one logger",
    "profiling",
    "regularization",
    "rerun engine",
    "RNG and initialization",
    "sft",
    "straggler",
    "tokenizer",
    "training",
    "Transformer-Engine",
    "Triton autotune policy",
    "validation",
    "workload inspector",
)
# Reasons, each with the space-separated patterns of the flags' destinations.
_REFUSED = {
    "is not needed: say how many layers each stage holds with --pipeline-model-parallel-layout": """
        decoder_*_pipeline_num_layers account_for_*_in_pipeline_split""",
    "would build another model than --hf-model's": """spec hybrid_*_pattern yaml_cfg use_checkpoint_args rope_type
        init_method_xavier_uniform data_parallel_random_init vocab_extra_ids""",
    "is not supported: the model runs in bf16 or fp32": "fp16 fp16_lm_cross_entropy logit_dtype",
    "is not supported: weights are sharded by TP, EP and PP": "use_*fsdp*",
    "is not supported: only torch_dist checkpoints describe a stage with no decoder layer": "ckpt_convert_*",
    "can't keep Gated DeltaNet's state within a document. Use --dataloader-inter-document-masking": """
        reset_position_ids reset_attention_mask""",
    "is not supported: it needs a part of pretrain_gpt.py that this module lacks": """fim_* te_precision_config_file
        lazy_mpu_init freeze_all_layers tensor_metrics moe_routing_trace_* check_for_spiky_loss""",
}
# These can't change the result.
_WITHOUT_EFFECT = """make_vocab_size_divisible_by max_position_embeddings cross_entropy_* cp_comm_type
    use_cpu_initialization perform_initialization bias_gelu_fusion use_rotary_position_embeddings
    add_position_embedding ffn_hidden_size"""
# These reach the bridge by another way.
_PASSED_APART = """bf16 transformer_impl pipeline_model_parallel_* mtp_num_layers mtp_loss_scaling_factor
    mtp_detach_heads mtp_use_repeated_layer"""
# The flags whose field has another name.
_FIELD_OF_FLAG = {
    "recompute_activations": "recompute_granularity",
    "bias_swiglu_fusion": "bias_activation_fusion",
    "fp8_param_gather": "fp8_param",
    "fp4_param_gather": "fp4_param",
}
# Megatron-LM's loop, DDP and optimizer count on these fields, whether or not a flag set them.
_SHARED_FIELDS = (
    "sequence_parallel",
    "calculate_per_token_loss",
    "overlap_p2p_comm",
    "batch_p2p_comm",
    "deallocate_pipeline_outputs",
)


@dataclass(frozen=True)
class Flags:
    """A command line, checked against its model."""

    words: list[str]  # for Megatron-LM to parse
    defaults: dict[str, Any]  # for its parser
    field_names: list[str]  # the fields of `TransformerConfig` that the bridge is to take from Megatron-LM's
    draft_steps: int

    def add_to(self, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Prepares Megatron-LM's parser. It is the `extra_args_provider`."""
        _add_our_flags(parser)
        parser.set_defaults(**self.defaults)
        return parser


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(_OUR_GROUP)
    group.add_argument("--hf-model", required=True, help="a Hub id or a Hugging Face folder: the model and its weights")
    group.add_argument("--random-weights", action="store_true", help="start from --seed, and not from its weights")


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def read_flags(words: Sequence[str]) -> Flags:
    """Refuses what can't be honoured, before any process group or model exists."""
    parser = add_megatron_arguments(
        argparse.ArgumentParser("mcore_qwen35.integrations.megatron_lm", allow_abbrev=False)
    )
    _add_our_flags(parser)
    groups = {}
    spellings = {}
    for title, action in options_by_group(parser):
        action.default = argparse.SUPPRESS  # Then the parsed values are just those that were given.
        groups[action.dest] = title
        for option in action.option_strings:
            if any(word.partition("=")[0] == option for word in words):
                spellings[action.dest] = option
    given = {name: value for name, value in vars(parser.parse_args(words)).items() if name in spellings}

    with in_the_librarys_words():
        source = locate_model(given["hf_model"], key="--hf-model")
    model = read_architecture(source.config, source.name)
    of_model = _model_flags(model)
    config_fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    field_names = list(_SHARED_FIELDS)
    for name, value in given.items():
        flag = spellings[name]
        reason = next((reason for reason, patterns in _REFUSED.items() if _matches(name, patterns)), None)
        if reason:
            raise UserError(f"{flag} {reason}.")
        if name in of_model and not (model.experts and name == "ffn_hidden_size"):
            if not _agrees(name, value, of_model[name], model):
                raise UserError(f"{flag} contradicts {source.name}, whose config makes {name} {of_model[name]}.")
        elif _matches(name, _WITHOUT_EFFECT) or _matches(name, _PASSED_APART):
            continue
        elif name in _FIELD_OF_FLAG or name in config_fields:
            field_names.append(_FIELD_OF_FLAG.get(name, name))
        elif groups[name] not in _TRAINERS_GROUPS:
            raise UserError(f"{flag} is for another model or task than training Qwen3.5. Remove it.")
    _check_data(given)

    draft_steps = _draft_steps(given, source)
    # Megatron-LM is told of one MTP layer, however many steps run on it. The last of a repeated flag wins.
    words = [*words, "--mtp-num-layers", str(min(draft_steps, 1))]
    if "pipeline_model_parallel_layout" in given:
        words += ["--pipeline-model-parallel-layout", re.sub("m+", "m", given["pipeline_model_parallel_layout"])]
    return Flags(words, of_model | _other_defaults(given, source, model), field_names, draft_steps)


def _model_flags(model: Architecture) -> dict[str, Any]:
    """Returns the values that describe the model, by the flags' destinations."""
    values = architecture_fields(model)
    del values["activation_func"], values["gated_linear_unit"]
    return values | {
        "num_experts": values.pop("num_moe_experts", None),
        "swiglu": True,
        "group_query_attention": True,
        "position_embedding_type": "rope",
        "rotary_base": int(model.rope_theta),
        "rotary_percent": model.partial_rotary_factor,
        "untie_embeddings_and_output_weights": not model.tie_word_embeddings,
        "experimental_attention_variant": "gated_delta_net",
        # Megatron-LM only counts FLOPs with it, and in 0.19 would want a list to have an entry for the MTP head.
        "linear_attention_freq": (*model.layer_types, "full_attention").index("full_attention") + 1,
        "moe_layer_freq": 1,
        "vocab_size": model.vocab_size,
        "padded_vocab_size": model.vocab_size,
    }


def _agrees(name: str, given: Any, expected: Any, model: Architecture) -> bool:
    if name == "linear_attention_freq":
        expected = [int(kind == "linear_attention") for kind in model.layer_types]
        if isinstance(given, int) and given > 0:
            given = [int(layer % given != 0) for layer in range(1, model.num_layers + 1)]
    if name == "moe_layer_freq" and isinstance(given, list):
        expected = [1] * model.num_layers
    if name == "padded_vocab_size":
        return bool(given >= expected)
    return bool(given == expected)


def _other_defaults(given: dict[str, Any], source: ModelSource, model: Architecture) -> dict[str, Any]:
    """Returns the defaults that are not Megatron-LM's. Its own would add dropout, and ask for GPT-2's tokenizer."""
    defaults = {
        "hidden_dropout": 0.0,
        "attention_dropout": model.attention_dropout,
        "init_method_std": model.initializer_range,
        "max_position_embeddings": given.get("seq_length"),
        "create_attention_mask_in_dataloader": False,
        "moe_token_dispatcher_type": "alltoall",
        "tokenizer_type": "SFTTokenizer" if given.get("sft") else "HuggingFaceTokenizer",
    }
    if given.get("tokenizer_type", "HuggingFaceTokenizer") in ("HuggingFaceTokenizer", "SFTTokenizer"):
        defaults["tokenizer_model"] = str(source.tokenizer_folder or source.name)
    return defaults


def _check_data(given: dict[str, Any]) -> None:
    if given.get("ckpt_format", "torch_dist") != "torch_dist":
        raise UserError("--ckpt-format must be torch_dist, the only one that describes a stage with no decoder layer.")
    if given.get("dataloader_inter_document_masking") and given.get("context_parallel_size", 1) > 1:
        raise UserError(
            "--dataloader-inter-document-masking doesn't pad documents for --context-parallel-size. Remove one."
        )
    if given.get("sft") and "sft_tokenizer_prompt_format" not in given:
        raise UserError(
            "--sft would use Nemotron's chat template. --sft-tokenizer-prompt-format default uses the model's, but "
            "trains on the prompts too. `mcore-qwen35 train` uses the model's and trains on the replies."
        )
    has_data = any(_matches(name, "*data_path *data_args_path mock_data") for name in given)
    if not has_data:  # Some releases would train on mock data.
        raise UserError("Name the data with --data-path or --train-data-path, or pass --mock-data.")


def _draft_steps(given: dict[str, Any], source: ModelSource) -> int:
    if "mtp_num_layers" not in given:
        layout = given.get("pipeline_model_parallel_layout")
        return int("m" in layout if layout else has_head(source))
    steps: int = given["mtp_num_layers"]
    if steps > 1 and not given.get("mtp_use_repeated_layer"):
        raise UserError(
            f"--mtp-num-layers {steps} asks for that many heads, and Qwen3.5 has one. "
            "Add --mtp-use-repeated-layer to train it for that many draft steps."
        )
    return steps
