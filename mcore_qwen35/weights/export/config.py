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
    return not origin.folder or ("text_config" in source and origin.prefix == FLAT_PREFIX)


def export_prefix(source: dict[str, Any], origin: Origin, names: Collection[str]) -> str:
    """Returns the prefix that engines expect of the language model's tensors, given the export's config.

    transformers loads either prefix under either config, and so saves models in which the two disagree.
    """
    is_wrapped = "text_config" in source and not _is_written_as_text_only(source, origin, names)
    return WRAPPED_PREFIX if is_wrapped else FLAT_PREFIX


def export_config(
    source: dict[str, Any], origin: Origin, names: Collection[str], keeps_quantisation: bool
) -> dict[str, Any]:
    config = copy.deepcopy(_text_only(source) if _is_written_as_text_only(source, origin, names) else source)
    config.pop(NAMED_WEIGHTS, None)
    text = text_config(config)
    # Qwen3-Next ships its head with no key for it.
    if config["model_type"] != "qwen3_next":
        text["mtp_num_hidden_layers"] = int(any(name.startswith(MTP_PREFIX) for name in names))
    if keeps_quantisation:
        if "quantization_config" in config:
            exclude_head(config["quantization_config"], names)
        return config
    for level in (config, text):
        level.pop("quantization_config", None)
        level |= {key: origin.dtype for key in ("dtype", "torch_dtype") if key in level}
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
    """Adds the head's modules to every exclusion list. By full name, since engines read different patterns."""
    modules = {name.removesuffix(".weight") for name in names if name.startswith(MTP_PREFIX) and "norm" not in name}
    modules |= {module.partition(".experts.")[0] + ".experts" for module in modules if ".experts." in module}
    method = quantization.get("quant_method")
    usual = "exclude_modules" if method is None else "modules_to_not_convert" if method == "fp8" else "ignore"
    for key in [key for key in _EXCLUSION_LISTS if key in quantization] or [usual]:
        listed = quantization.get(key) or []
        quantization[key] = listed + sorted(modules.difference(listed))
    if layers := quantization.get("quantized_layers"):
        quantization["quantized_layers"] = {
            name: how for name, how in layers.items() if not name.startswith(MTP_PREFIX)
        }
