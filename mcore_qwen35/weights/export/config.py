"""The config files of an export, which say what it really holds."""

import copy
from collections.abc import Collection
from typing import Any

from mcore_qwen35.model.architecture.language_model import text_config
from mcore_qwen35.weights.hf.folder import VISION_PREFIXES
from mcore_qwen35.weights.hf.table import FLAT_PREFIX, MTP_PREFIX, WRAPPED_PREFIX
from mcore_qwen35.weights.hf.tensor_files import NAMED_WEIGHTS
from mcore_qwen35.weights.sources.checkpoints import Origin

_EXCLUSION_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


def _is_written_as_text_only(source: dict[str, Any], origin: Origin, names: Collection[str]) -> bool:
    if any(name.startswith(VISION_PREFIXES) for name in names):
        return False
    if not origin.folder:  # random weights
        return True
    return "text_config" in source and origin.prefix == FLAT_PREFIX


def export_prefix(source: dict[str, Any], origin: Origin, names: Collection[str]) -> str:
    """Returns the prefix that engines expect of the language model's tensors, given the export's config.

    transformers loads either prefix under either config, and so saves models in which the two disagree.
    """
    is_wrapped = "text_config" in source and not _is_written_as_text_only(source, origin, names)
    return WRAPPED_PREFIX if is_wrapped else FLAT_PREFIX


def export_config(
    source: dict[str, Any], origin: Origin, names: Collection[str], keeps_quantisation: bool
) -> dict[str, Any]:
    """Returns the export's config.json.

    Args:
        source: The config that the model was built from.
        origin: The run's first source.
        names: The export's tensors.
        keeps_quantisation: Whether the trunk is exported in the source's quantised form.
    """
    if _is_written_as_text_only(source, origin, names):
        source = _text_only(source)
    config = copy.deepcopy(source)
    config.pop(NAMED_WEIGHTS, None)
    text = text_config(config)
    # Qwen3-Next ships its head with no key for it.
    if config["model_type"] != "qwen3_next":
        has_head = any(name.startswith(MTP_PREFIX) for name in names)
        text["mtp_num_hidden_layers"] = 1 if has_head else 0
    if keeps_quantisation:
        if "quantization_config" in config:
            exclude_head(config["quantization_config"], names)
        return config
    for level in (config, text):
        level.pop("quantization_config", None)
        for key in ("dtype", "torch_dtype"):
            if key in level:
                level[key] = origin.dtype
    if not origin.folder:
        config["dtype"] = origin.dtype
    return config


def _text_only(source: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the language model alone. vLLM fails on a text model with M-RoPE keys."""
    config = dict(text_config(source))
    if "text_config" in source:
        moe = "moe" in source["model_type"]
        config["model_type"] = "qwen3_5_moe_text" if moe else "qwen3_5_text"
        config["architectures"] = ["Qwen3_5MoeForCausalLM" if moe else "Qwen3_5ForCausalLM"]
        config["tie_word_embeddings"] = source.get("tie_word_embeddings", config.get("tie_word_embeddings", False))
        for key in ("quantization_config", "dtype", "torch_dtype"):
            if key in source:
                config.setdefault(key, source[key])
    for key in ("rope_parameters", "rope_scaling"):
        if config.get(key):
            config[key] = {name: value for name, value in config[key].items() if not name.startswith("mrope")}
    return config


def exclude_head(quantization: dict[str, Any], names: Collection[str]) -> None:
    """Marks the MTP head as unquantised in a quantisation config. `names` are the export's tensors.

    Its modules go in every exclusion list by their full names, since engines read patterns differently.
    """
    modules = set()
    for name in names:
        if name.startswith(MTP_PREFIX) and "norm" not in name:
            module = name.removesuffix(".weight")
            modules.add(module)
            if ".experts." in module:
                mlp, _, _ = module.partition(".experts.")
                modules.add(f"{mlp}.experts")
    lists = [key for key in _EXCLUSION_LISTS if key in quantization]
    if not lists:
        lists = [_usual_exclusion_list(quantization.get("quant_method"))]
    for key in lists:
        listed = quantization.get(key) or []
        quantization[key] = listed + sorted(modules.difference(listed))
    layers = quantization.get("quantized_layers")
    if layers:
        quantization["quantized_layers"] = {
            name: method for name, method in layers.items() if not name.startswith(MTP_PREFIX)
        }


def _usual_exclusion_list(method: str | None) -> str:
    if method is None:  # ModelOpt's hf_quant_config.json
        return "exclude_modules"
    if method == "fp8":
        return "modules_to_not_convert"
    return "ignore"
