"""Makes a run's TransformerConfig, and checks YAML values by name and type against any of Megatron's configs."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.fp8_utils import get_fp8_align_size
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from mcore_qwen35.compat.packages import Backend
from mcore_qwen35.compat.versions import VERSION, check_recompute, has_fused_router_for_padding, require_support
from mcore_qwen35.errors import UserError, did_you_mean
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.values import as_number
from mcore_qwen35.model.attention_kernel import choose_attention_kernel
from mcore_qwen35.model.config import apply_process_settings, make_config
from mcore_qwen35.trainer.config.loading import suggest_key
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run
from mcore_qwen35.trainer.config.schema import OptimizerSection
from mcore_qwen35.trainer.config.sizes import Sizes
from mcore_qwen35.trainer.cuda_graphs import check_graphs

_KINDS = {"megatron": TransformerConfig, "optimizer": OptimizerConfig, "ddp": DistributedDataParallelConfig}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "uint8"}  # as Megatron-LM's flags have it


def transformer_config(run: Run, backend: Backend, device_type: str) -> TransformerConfig:
    """Returns the run's config, with the defaults and checks that depend on its data and batch sizes."""
    sizes = run.sizes
    asked = _asked_fields(run)
    interleaved = run.placement.layout.vp_size > 1
    working_group_size = choose_group_size(sizes.microbatches, sizes.pp)
    bulk_overlap = run.config.train.trainable.language_model == "full" and not asked.get("delay_wgrad_compute")
    defaults = {
        # gloo still reads a tensor after an overlapped send returns.
        "deallocate_pipeline_outputs": device_type != "cpu" or not asked.get("overlap_p2p_comm"),
        "microbatch_group_size_per_vp_stage": working_group_size if interleaved else sizes.pp,
        "tp_comm_bulk_dgrad": bulk_overlap,
        "tp_comm_bulk_wgrad": bulk_overlap,
    }
    if run.architecture.experts and backend == "transformer_engine" and has_fused_router_for_padding():
        # The library leaves it off, since the fused router can't replay a choice of experts.
        is_fp32 = asked.get("moe_router_dtype", "fp32") == "fp32"
        defaults["moe_router_fusion"] = is_fp32 and not asked.get("deterministic_mode")
    if _rows_have_own_positions(run):
        defaults["apply_rope_fusion"] = False
    parallel = {
        "tensor_model_parallel_size": sizes.tp,
        "sequence_parallel": sizes.sequence_parallel,
        "context_parallel_size": sizes.cp,
        "expert_model_parallel_size": sizes.ep,
        "expert_tensor_parallel_size": sizes.etp,
    }
    dtype = getattr(torch, run.config.model.dtype)
    config = make_config(run.architecture, run.placement, parallel, dtype, backend, device_type, asked, defaults)

    group_size = config.microbatch_group_size_per_vp_stage
    if interleaved and not is_valid_group_size(group_size, sizes.microbatches, sizes.pp):
        raise UserError(
            f"megatron.microbatch_group_size_per_vp_stage {group_size} leaves a group of fewer than PP ({sizes.pp}) "
            f"out of {sizes.microbatches} micro-batches. Remove it, or use {working_group_size}."
        )
    layers_by_stage = [len(stage.layers) for stage in run.placement.stages]
    check_recompute(config, None if LAYOUT_KEY in run.open_keys else layers_by_stage)
    if config.cuda_graph_impl != "none":
        check_graphs(config, run.description, run.config.data.packing, sizes.micro_batch, device_type)
    if config.fp8:
        check_fp8_sizes(config.fp8_recipe, run.architecture, sizes, run.config.data.seq_length)
    return config


def _asked_fields(run: Run) -> dict[str, Any]:
    """Returns the `megatron:` section with Megatron's types, checked against the run's other sections."""
    if any(key.startswith("cuda_graph_") for key in run.config.megatron):
        require_support("megatron.cuda_graph_impl")
    asked = typed_fields("megatron", run.config.megatron)
    fp8_param_gather = run.config.ddp.get("fp8_param_gather")
    if fp8_param_gather:
        asked.setdefault("fp8_param", True)
    if fp8_param_gather is not None and bool(fp8_param_gather) != asked.get("fp8_param", False):
        raise UserError("megatron.fp8_param and ddp.fp8_param_gather are one setting, and they disagree. Give it once.")

    trainable = run.config.train.trainable
    head_is_not_full = run.placement.has_mtp and trainable.mtp != "full"
    if asked.get("fp8_param") and (trainable.language_model != "full" or head_is_not_full):
        raise UserError(
            "megatron.fp8_param needs all of the language model and its head to train. A frozen weight has no master "
            "copy, so checkpoints and exports would hold it rounded to 8 bits."
        )
    if asked.get("fp8_param") and run.config.model.dtype != "bfloat16":
        raise UserError(
            "megatron.fp8_param needs model.dtype: bfloat16. Megatron keeps no master copy of fp32 weights."
        )
    if asked.get("moe_shared_expert_overlap") and trainable.has_adapters:
        raise UserError(
            "megatron.moe_shared_expert_overlap would bypass the TP collectives of LoRA's adapters. Remove it."
        )
    if asked.get("moe_expert_rank_capacity_factor") and trainable.has_adapters:
        raise UserError(
            "megatron.moe_expert_rank_capacity_factor keeps the experts' token counts on the GPU, and LoRA's adapters "
            "need them on the host. Remove it."
        )
    if asked.get("apply_rope_fusion") and _rows_have_own_positions(run):
        raise UserError("megatron.apply_rope_fusion with images needs data.packing, or train.micro_batch_size: 1.")
    return asked


def _rows_have_own_positions(run: Run) -> bool:
    """With images, each row of a micro-batch has its own positions, and the fused RoPE takes one set for all."""
    return bool(run.vision) and run.sizes.micro_batch > 1 and not run.config.data.packing


def attention_kernel_of(run: Run, config: TransformerConfig, device: torch.device) -> str:
    """Chooses the attention kernel, and returns its name in words.

    It may change `config`, so call it on the one that the model is built with.
    """
    apply_process_settings(config)  # Some kernels are not deterministic.
    data = run.config.data
    return choose_attention_kernel(config, data.seq_length, run.sizes.micro_batch, data.packing, device)


def check_fp8_sizes(recipe: str, model: Architecture, sizes: Sizes, seq_length: int) -> None:
    """Refuses GEMMs that FP8 can't align. Transformer Engine would say so only in the first forward pass."""
    unit = get_fp8_align_size(recipe)
    problem = f"megatron.fp8 with the {recipe} recipe needs multiples of {unit}"

    key_width = model.linear_num_key_heads * model.linear_key_head_dim
    value_width = model.linear_num_value_heads * model.linear_value_head_dim
    rows = 2 * (key_width + value_width + model.linear_num_value_heads)  # q and k, v and z, beta and alpha
    if (rows // sizes.tp) % unit:
        working = [str(tp) for tp in range(1, sizes.tp) if rows % (tp * unit) == 0 and sizes.tp % tp == 0]
        remedy = f"Use TP {' or '.join(working)}" if working else "Use another recipe, or no FP8"
        raise UserError(f"{problem}, and GDN's input projection has {rows // sizes.tp} rows on a TP rank. {remedy}.")

    tokens = seq_length * sizes.micro_batch // sizes.cp
    if sizes.sequence_parallel:
        tokens //= sizes.tp
    if tokens % unit:
        raise UserError(f"{problem}, and a rank has {tokens} tokens in a micro-batch. Change data.seq_length.")


def unknown_keys(document: Mapping[str, Any]) -> list[str]:
    """Returns a line for each key of `megatron:`, `optimizer:` and `ddp:` that is neither ours nor Megatron's."""
    lines = []
    for section, kind in _KINDS.items():
        if not isinstance(document.get(section), dict):
            continue
        fields = [field.name for field in dataclasses.fields(kind) if field.init]
        ours = OptimizerSection.model_fields if section == "optimizer" else ()
        for key in document[section]:
            if key not in fields and key not in ours:
                hint = suggest_key(f"{section}.{key}") or did_you_mean(str(key), fields, f"{section}.")
                lines.append(
                    f"Unknown key {section}.{key}: megatron-core {VERSION}'s {kind.__name__} has no such field.{hint}"
                )
    return lines


def require_known_keys(document: Mapping[str, Any]) -> None:
    lines = unknown_keys(document)
    if lines:
        raise UserError("\n".join(lines))


def typed_fields(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a section's YAML values, converted to the types of the fields of Megatron's config."""
    require_known_keys({section: values})
    annotations = {field.name: field.type for field in dataclasses.fields(_KINDS[section])}
    typed = {}
    for key, value in values.items():
        try:
            typed[key] = _convert(value, annotations[key])
        except (ValueError, TypeError, KeyError, OverflowError, PydanticUserError):
            raise UserError(f"{section}.{key} is {value!r}, but it must be {_describe(annotations[key])}.") from None
    return typed


def _options(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union, and nothing for any other type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else ()


def _convert(value: Any, annotation: Any) -> Any:
    """YAML has no dtypes or enums, and reads 1e4 as text. One item may stand for a list."""
    kinds = _options(annotation) or (annotation,)
    if isinstance(value, bool) and bool not in kinds:
        raise ValueError(value)
    if torch.dtype in kinds:
        name = str(value).lower().removeprefix("torch.")
        value = getattr(torch, _DTYPES.get(name, name), None) or name
    for kind in kinds:
        if isinstance(kind, enum.EnumType) and str not in kinds:
            value = kind[value]
        elif kind is int:
            value = as_number(value)
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    try:
        return adapter.validate_python(value)
    except ValidationError:
        return adapter.validate_python([value])


def _describe(annotation: Any) -> str:
    options = _options(annotation)
    if options:
        return " or ".join(_describe(option) for option in options if option is not type(None))
    if typing.get_origin(annotation) is typing.Literal:
        return "one of " + ", ".join(map(str, typing.get_args(annotation)))
    if typing.get_origin(annotation) in (list, tuple):
        return f"a list, each {_describe(typing.get_args(annotation)[0])}"
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return "one of " + ", ".join(annotation.__members__)
    plain = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        torch.dtype: "a dtype such as bf16",
    }
    return plain.get(annotation, "a Python object, which YAML can't give")
