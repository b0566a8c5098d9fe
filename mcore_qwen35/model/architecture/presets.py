"""The language models of the released sizes, so that they can be checked and pretrained with no download."""

import copy
from typing import Any


def _text_model(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, **mlp: Any) -> dict[str, Any]:
    moe = "num_experts" in mlp
    return {
        "architectures": ["Qwen3_5MoeForCausalLM" if moe else "Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_moe_text" if moe else "qwen3_5_text",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "max_position_embeddings": 262144,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        "mtp_num_hidden_layers": 1,
        "tie_word_embeddings": False,
        **mlp,
    }


def _experts(count: int, active: int, width: int) -> dict[str, int]:
    return {
        "num_experts": count,
        "num_experts_per_tok": active,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


# By the release's name; a preset's name is that in lower case.
RELEASES = {
    "Qwen3.5-0.8B": _text_model(24, 1024, 8, 2, 16, intermediate_size=3584, tie_word_embeddings=True),
    "Qwen3.5-27B": _text_model(64, 5120, 24, 4, 48, intermediate_size=17408),
    "Qwen3.5-35B-A3B": _text_model(40, 2048, 16, 2, 32, **_experts(256, 8, 512)),
    "Qwen3.5-122B-A10B": _text_model(48, 3072, 32, 2, 64, **_experts(256, 8, 1024)),
    "Qwen3.5-397B-A17B": _text_model(60, 4096, 32, 2, 64, **_experts(512, 10, 1024)),
    "Qwen3.8-2.4T-A95B": _text_model(92, 8192, 64, 4, 128, **_experts(512, 10, 2048)),
}
PRESETS = {name.lower(): name for name in RELEASES}

_LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_TOWERS = {name: _LARGE_TOWER for name in RELEASES if name.startswith("Qwen3.5")}
_TOWERS["Qwen3.5-0.8B"] = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}


def config_with_tower(preset: str) -> dict[str, Any]:
    """Returns the whole release's config, if it has a vision tower, for a run with images."""
    release = PRESETS[preset.lower()]
    text = copy.deepcopy(RELEASES[release])
    if release not in _TOWERS:
        return text
    text["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    (text_architecture,) = text.pop("architectures")
    return {
        "architectures": [text_architecture.replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": _TOWERS[release] | {"out_hidden_size": text["hidden_size"]},
    }
