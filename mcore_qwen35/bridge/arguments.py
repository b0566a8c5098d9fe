"""Checks the arguments of `Bridge.from_pretrained` against Megatron's state, and makes the config from them."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, get_args

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from pydantic import ValidationError

from mcore_qwen35.bridge.head_lookup import has_head
from mcore_qwen35.compat.packages import Backend, choose_backend
from mcore_qwen35.compat.versions import check_recompute, check_stock_transfers, swaps_shapes
from mcore_qwen35.errors import SettingError, UserError, did_you_mean
from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.syntax import from_lists
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.parallel_sizes import check_parallel_sizes
from mcore_qwen35.model.architecture.refused import why_refused
from mcore_qwen35.model.architecture.rope import checked_override
from mcore_qwen35.model.architecture.trainable import LoraSection
from mcore_qwen35.model.architecture.values import problem_of
from mcore_qwen35.model.config import decided_fields, make_config
from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.weights.sources.adapters import read_adapter_config
from mcore_qwen35.weights.sources.models import ModelSource

# Our trainer sets these by itself, and a host may.
_THE_HOSTS_OWN = ("calculate_per_token_loss", "variable_seq_lengths", "timers", "*_func")
# Frameworks pass these whether or not they are in use.
_OFF_BY_DEFAULT = ("fp8*", "fp4*", "recompute_*", "cpu_offloading*", "attention_backend")
# How a `SettingError` names settings to the library's caller. `errors.YAML_WORDS` has the same keys.
LIBRARY_WORDS = {
    "megatron": "",
    "parallel": "",
    "megatron_settings": "the settings",
    "model_path": "the model's path",
    "backend_is": "backend=",
    "mtp_steps": "mtp_num_layers",
    "leave_out_mtp": "pass mtp_num_layers=0",
    "use_random_weights": "load `bridge.random_weights()`",
    "without_a_head": "Pass mtp_num_layers=0, or load `bridge.random_weights()` into the head.",
}


@contextlib.contextmanager
def in_the_librarys_words() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise UserError(error.worded(LIBRARY_WORDS)) from None


def take_mtp_settings(source: ModelSource, fields: dict[str, Any]) -> MtpSection:
    """Removes the head's settings from `fields`. Its loss reaches the trunk only if the host gave it a weight."""
    names = {"mtp_num_layers": "num_steps"} | {
        f"mtp_{name}": name for name in ("loss_scaling_factor", "loss", "detach", "step_weights")
    }
    given = {name: fields.pop(argument) for argument, name in names.items() if argument in fields}
    given.setdefault("detach", "loss_scaling_factor" not in given)
    if "num_steps" not in given:
        given["num_steps"] = int(has_head(source))
    elif given["num_steps"] is None:  # Megatron's way to say that there is no head
        given["num_steps"] = 0
    try:
        return MtpSection(**given)
    except ValidationError as error:
        first = error.errors()[0]
        argument = next(argument for argument, name in names.items() if name == first["loc"][0])
        raise UserError(f"{argument} is {first['input']!r}: {problem_of(first, LIBRARY_WORDS)}.") from None


def read_lora(written: Any, source: ModelSource, model: Architecture) -> LoraSection:
    """Reads `lora`. An adapter that is the source gives its own rank and scale as the defaults, and so trains on."""
    if not isinstance(written, Mapping):
        raise UserError(f'lora is {written!r}; it must be a dict, such as {{"rank": 16, "alpha": 32}}.')
    defaults = read_adapter_config(source.adapter).as_lora_section(model.num_layers) if source.adapter else {}
    try:
        return LoraSection.model_validate(defaults | dict(written))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"lora[{first['loc'][0]!r}]: {problem_of(first, LIBRARY_WORDS)}.") from None


def read_rope_scaling(written: Any) -> dict[str, Any] | None:
    try:
        return None if written is None else checked_override(written)
    except ValueError as error:
        raise UserError(f"rope_scaling is {written!r}: {error}.") from None


def read_layout(written: Any, model: Architecture, mtp: bool) -> Layout:
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    vp = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
    if written is None:
        return Layout.even(model.num_layers, pp, mtp, vp)
    # Megatron writes an m for each MTP layer, and keeps them all on one stage.
    text = re.sub("m+", "m", written if isinstance(written, str) else from_lists(written))
    layout = Layout.parse(text, pp, model.num_layers, mtp)
    if layout.vp_size != vp:
        wanted = layout.vp_size if layout.vp_size > 1 else None
        raise UserError(
            f'The layout "{layout}" gives each of {pp} pipeline ranks {layout.vp_size} of its stages, and Megatron was '
            f"started for {vp}. Pass virtual_pipeline_model_parallel_size={wanted} to initialize_model_parallel."
        )
    return layout


def config_for_host(
    model: Architecture, placement: Placement, dtype: torch.dtype, backend: str, fields: dict[str, Any]
) -> TransformerConfig:
    """Returns a config that is right under Megatron's own schedules and transfers."""
    if dtype not in (torch.bfloat16, torch.float32):
        raise UserError(f"dtype is {dtype!r}; it must be torch.bfloat16 or torch.float32.")
    if backend not in ("auto", *get_args(Backend)):
        raise UserError(f"backend is {backend!r}; it must be auto, transformer_engine or torch.")
    device_type = torch.device(torch.cuda.current_device()).type
    layout = placement.layout
    chosen = choose_backend(backend, device_type)
    tp = parallel_state.get_tensor_model_parallel_world_size()
    sizes = {
        "tensor_model_parallel_size": tp,
        "sequence_parallel": bool(fields.pop("sequence_parallel", True)) and tp > 1,
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    if not model.experts:
        # Megatron's expert TP defaults to TP, and the host may have another model that does have experts.
        for name in ("expert_model_parallel_size", "expert_tensor_parallel_size"):
            sizes[name] = 1
            fields.pop(name, None)
    check_parallel_sizes(model, *sizes.values())
    asked = _not_decided(fields, decided_fields(model, placement, dtype, chosen) | sizes)
    defaults: dict[str, Any] = {"moe_aux_loss_coeff": 0.0}  # It would move the trunk behind the host's own loss.
    if swaps_shapes(layout.pp_size, layout.vp_size) and not asked.get("batch_p2p_comm"):
        defaults["overlap_p2p_comm"] = True
    config = make_config(model, placement, sizes, dtype, chosen, device_type, asked, defaults)
    check_stock_transfers(config)
    check_recompute(config, [len(stage.layers) for stage in placement.stages])
    return config


def _not_decided(fields: Mapping[str, Any], decided: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that are the host's to set. It may repeat what is decided, or a default that stays."""
    defaults = {field.name: field.default for field in dataclasses.fields(TransformerConfig) if field.init}
    asked = {}
    for name, value in fields.items():
        if name not in defaults:
            raise UserError(f"TransformerConfig has no field {name}.{did_you_mean(name, defaults)}")
        reason = why_refused("megatron", name)
        if name in decided:
            if value != decided[name]:
                raise UserError(
                    f"{name} is {value!r}, but the model, the dtype and Megatron's parallel state make it "
                    f"{decided[name]!r}. Remove it."
                )
        elif value == defaults[name] and any(fnmatchcase(name, each) for each in _OFF_BY_DEFAULT):
            continue
        elif name.startswith("cuda_graph_") and not reason:
            if value != defaults[name]:
                raise UserError(f"{name}: only our trainer captures CUDA graphs of these chunks. Remove it.")
        elif name == "moe_expert_rank_capacity_factor" and value is not None:
            raise UserError(f"{name} drops the tokens past it, and only our trainer then repeats the step. Remove it.")
        elif not reason or any(fnmatchcase(name, each) for each in _THE_HOSTS_OWN):
            asked[name] = value
        elif value != defaults[name]:
            raise UserError(f"{name} {reason}. Remove it.")
    return asked
