"""Turns verl's configs into the arguments of `Bridge.from_pretrained`, and refuses what can't be honoured."""

import re
from typing import Any

import torch
from omegaconf import OmegaConf
from verl.utils.megatron_utils import mapping_string_to_attn_backend

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.compat.versions import CLIPS_HEAD_APART, VERSION
from mcore_qwen35.errors import UserError

_LAYOUT = "pipeline_model_parallel_layout"
# Our targets, and the names in `lora.target_modules` that together make up each.
_LORA_TARGETS = {
    "attention": {"linear_qkv", "linear_proj"},
    "gdn": {"in_proj", "out_proj"},
    "mlp": {"linear_fc1", "linear_fc2"},
    "experts": {"linear_fc1", "linear_fc2"},
}
# The only value that each of these keys of `lora` may have, which is verl's default.
_LORA_FIXED = {"type": "lora", "dropout_position": "pre", "lora_B_init_method": "zero", "dtype": None}
# `override_config` may hold these, which don't change what is computed.
_HARMLESS_OVERRIDES = ("attn_implementation", "_attn_implementation", "use_cache", "max_position_embeddings")


def _plain(value: Any) -> Any:
    """verl's configs hold Hydra's own lists and dicts."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value


def trains_head(model: Any, engine: Any) -> bool:
    is_actor = not engine.forward_only and model.model_type != "value_model"
    return bool(is_actor and model.mtp.enable and model.mtp.enable_train)


def bridge_arguments(model: Any, engine: Any, optimizer: Any) -> dict[str, Any]:
    """Returns the keyword arguments for one role's model. The arguments are verl's configs of those names."""
    _refuse_unsupported(model, engine)
    fields = {name: value for name, value in _plain(engine.override_transformer_config).items() if value is not None}
    fields = mapping_string_to_attn_backend(fields)
    if not fields.get("recompute_granularity"):
        fields.pop("recompute_modules", None)  # verl sets it whether or not anything is recomputed.
    if not is_installed("transformer_engine") and str(fields.get("attention_backend")).endswith("auto"):
        del fields["attention_backend"]
    layout = fields.pop(_LAYOUT, None) or engine.pipeline_model_parallel_layout
    if trains_head(model, engine):
        fields = _head_settings(model, engine, optimizer) | fields
    else:
        # The reference and the critic take the actor's settings, and hold no head.
        fields = {name: value for name, value in fields.items() if not name.startswith("mtp_")} | {"mtp_num_layers": 0}
        layout = _without_head(layout)
    is_frozen = engine.forward_only
    return {
        "dtype": getattr(torch, engine.dtype),
        _LAYOUT: layout,
        "value_head": model.model_type == "value_model",
        "lora": None if is_frozen else _lora(_plain(model.lora)),
        "rope_scaling": _plain(model.override_config).get("rope_scaling"),
        "sequence_parallel": engine.sequence_parallel,
        "variable_seq_lengths": True,
        **fields,
    }


def _without_head(layout: Any) -> Any:
    if layout is None:
        return None
    if isinstance(layout, str):
        return re.sub(r"m(\*\d+)?", "", layout)
    return [[part for part in stage if part != "mtp"] for stage in layout]


def _head_settings(model: Any, engine: Any, optimizer: Any) -> dict[str, Any]:
    if engine.mtp_trains_policy and model.mtp.detach_encoder:
        raise UserError("mtp_trains_policy and mtp.detach_encoder contradict each other. Turn one off.")
    detach = not engine.mtp_trains_policy
    if detach and optimizer.clip_grad > 0 and not CLIPS_HEAD_APART:
        raise UserError(
            f"megatron-core {VERSION} clips the head's gradient together with the policy's, so training the head would "
            "change the policy's update. Install megatron-core 0.19 or later, or set clip_grad to 0."
        )
    return {"mtp_num_layers": 1, "mtp_loss_scaling_factor": model.mtp.mtp_loss_scaling_factor, "mtp_detach": detach}


def _lora(lora: dict[str, Any]) -> dict[str, Any] | None:
    if not lora.get("rank"):
        return None
    for key, only in _LORA_FIXED.items():
        if lora.get(key, only) != only:
            raise UserError(f"lora.{key} is {lora[key]!r}, and this engine takes only {only!r}.")
    if lora.get("lora_A_init_method", "xavier") not in ("xavier", "kaiming"):
        raise UserError("lora.lora_A_init_method can't be chosen: this engine draws A as PEFT does. Remove it.")
    if lora.get("exclude_modules"):
        raise UserError("lora.exclude_modules is not supported. Leave those modules out of lora.target_modules.")
    if lora.get("adapter_path"):
        raise UserError("lora.adapter_path is not supported. Merge that adapter into the model first.")
    if not lora.get("freeze_language_model", True):
        raise UserError("lora.freeze_language_model can't be false: this engine freezes the weights under adapters.")
    modules = set(lora.get("target_modules") or ())
    targets = [target for target, names in _LORA_TARGETS.items() if names <= modules]
    left_over = modules.difference(*(_LORA_TARGETS[target] for target in targets))
    if left_over or not targets:
        raise UserError(
            f"lora.target_modules is {sorted(modules)}. It takes these, in pairs: linear_qkv and linear_proj, in_proj "
            "and out_proj, linear_fc1 and linear_fc2."
        )
    return {"rank": lora["rank"], "alpha": lora.get("alpha", 32), "dropout": lora.get("dropout", 0), "targets": targets}


def _refuse_unsupported(model: Any, engine: Any) -> None:
    overrides = [key for key in model.override_config if key not in (*_HARMLESS_OVERRIDES, "rope_scaling")]
    # For each setting: whether it is on, and the way out.
    settings = {
        "use_megatron_fsdp": (engine.use_megatron_fsdp, "Weights are sharded by TP, EP and PP."),
        "dynamic_context_parallel": (engine.dynamic_context_parallel, "Use context_parallel_size."),
        "qat.enable": (engine.qat.enable, "Turn it off."),
        "dist_checkpointing_path": (engine.dist_checkpointing_path, "The weights come from the model's path."),
        "override_mcore_model_config": (engine.override_mcore_model_config, "Remove it."),
        "router_replay.record_file": (engine.router_replay.record_file, "The choices travel with the batch."),
        "router_replay.replay_file": (engine.router_replay.replay_file, "The choices travel with the batch."),
        "hf_config_path": (model.hf_config_path != model.path, "The config comes from the model's path."),
        f"override_config of {overrides}": (overrides, "Change the model's config.json."),
        "lora_rank": (model.lora_rank, "It is for FSDP. Use lora.rank."),
        "lora_adapter_path": (model.lora_adapter_path, "Merge that adapter into the model first."),
        "enable_activation_offload": (model.enable_activation_offload, "It is for FSDP."),
    }
    for name, (is_on, remedy) in settings.items():
        if is_on:
            raise UserError(f"The mcore_qwen35 engine doesn't support {name}. {remedy}")
    for name in ("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"):
        if engine.override_transformer_config.get(name):
            raise UserError(f"The mcore_qwen35 engine doesn't support {name}: verl's losses are not run as its nodes.")
