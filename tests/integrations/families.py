"""Tiny checkpoints of the families that mcore-bridge trains with an MTP head, spelt as it saves them."""

import torch

from harness import tiny

IMAGE, VIDEO = tiny.VOCABULARY - 1, tiny.VOCABULARY - 2
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 16,
}


def _noise(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator) * (0.3 if len(shape) == 1 else 0.7 * shape[-1] ** -0.5)
        for name, shape in shapes.items()
    }


def _qwen3_5(moe, tied):
    from transformers import AutoConfig, Qwen3_5VisionModel

    text = tiny.text_config(moe=moe, tied=tied, full_attention_interval=4)
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text["partial_rotary_factor"] = 0.5  # mcore-bridge reads this, which transformers 5.19 would fill in with 0.25.
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "text_config": text,
        "vision_config": VISION,
        "tie_word_embeddings": tied,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
    }
    tensors = tiny.one_by_one(tiny.random_tensors(text), lambda name: name.startswith("mtp."))
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    with torch.device("meta"):
        tower = Qwen3_5VisionModel(AutoConfig.for_model(**config).vision_config)
    return config, tensors | _noise({f"model.visual.{name}": held.shape for name, held in tower.named_parameters()})


def _qwen3_next(tied):
    config = tiny.text_config(tied=tied, full_attention_interval=4, intermediate_size=40)
    config |= {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    return config, tiny.one_by_one(tiny.random_tensors(config), lambda name: True)


def _glm4_moe():
    """One dense layer and three MoE layers. Its head is stored as a fifth, with the embedding and output again."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "attention_bias": False,
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | {"num_hidden_layers": 5}))
    head = {"enorm": (32,), "hnorm": (32,), "shared_head.norm": (32,), "eh_proj": (32, 64)}
    shapes = {name: held.shape for name, held in model.state_dict().items()}
    tensors = _noise(shapes | {f"model.layers.4.{name}.weight": shape for name, shape in head.items()})
    tensors["model.layers.4.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.4.shared_head.head.weight"] = tensors["lm_head.weight"]
    return config, tiny.one_by_one(tensors, lambda name: True)


FAMILIES = {
    "qwen3.5-moe": lambda: _qwen3_5(moe=True, tied=False),
    "qwen3.5-tied": lambda: _qwen3_5(moe=False, tied=True),
    "qwen3-next": lambda: _qwen3_next(tied=False),
    "qwen3-next-tied": lambda: _qwen3_next(tied=True),
    "glm4-moe": _glm4_moe,
}
