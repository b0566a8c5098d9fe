"""Tiny checkpoints of each family, spelt and typed as its releases are."""

import json

import torch
from safetensors.torch import save_file

from harness.tiny import one_by_one, random_tensors, text_config, write_checkpoint

FP8 = torch.float8_e4m3fn
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "patch_size": 2,
}
SIDE_FILES = {
    "chat_template.jinja": "{{ messages }} é",
    "generation_config.json": '{"top_k": 20}',
    "tokenizer_config.json": "{}",
}


def _wrapped(text, tensors):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

    kind = text["model_type"].removesuffix("_text")
    text = {**text, "dtype": "bfloat16"}
    text["rope_parameters"] = {**text["rope_parameters"], "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {"model_type": kind, "architectures": [architecture], "text_config": text, "vision_config": VISION}
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    tower = {
        f"model.visual.{name}": tensor
        for name, tensor in Qwen3_5VisionModel(Qwen3_5VisionConfig(**VISION)).state_dict().items()
    }
    return config, {
        name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()
    } | tower


def release(family, **sizes):
    """The config and tensors of `qwen3.5-moe`, `qwen3.5-dense`, `qwen3.6`, `qwen3.8` or `qwen3-next`."""
    config = text_config(moe=family != "qwen3.5-dense", tied=family == "qwen3.5-dense", **sizes)
    if family == "qwen3-next":
        rope = config.pop("rope_parameters")
        del config["mtp_num_hidden_layers"], config["layer_types"], rope["rope_type"]
        config |= {
            "model_type": "qwen3_next",
            "architectures": ["Qwen3NextForCausalLM"],
            "intermediate_size": 40,
            **rope,
        }
    split = {"qwen3.5-moe": "mtp.", "qwen3-next": ("mtp.", "model.")}.get(family, ())
    tensors = one_by_one(random_tensors(config), lambda name: name.startswith(split))
    if family == "qwen3.8":
        config["output_gate_type"] = "swish"
    elif family != "qwen3-next":
        config, tensors = _wrapped(config, tensors)
    wide = () if family == "qwen3-next" else ("A_log", "linear_attn.norm.weight")
    tensors = {
        name: tensor.to(torch.float32 if name.endswith(wide) else torch.bfloat16) for name, tensor in tensors.items()
    }
    # Values that a detour through bf16, or through 1 + weight, would change.
    for name, tensor in tensors.items():
        if name.endswith(("A_log", "norm.weight")):
            tensor[0] = 1.0001 if name.endswith("A_log") else 0.001
    return config, tensors


def write_release(folder, config, tensors, shards=3):
    write_checkpoint(folder, config, tensors, shards)
    for name, text in SIDE_FILES.items():
        (folder / name).write_text(text)
    return folder


def modelopt_nvfp4(matrix):
    """What ModelOpt stores for a matrix, and what it reads back."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(matrix, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}, values


def quantised_release(folder, kind):
    """Experts one by one and quantised, the head's too. The NVFP4 one mixes in FP8 attention, as some releases do."""
    config, tensors = release("qwen3.5-moe", moe_intermediate_size=32)
    plain, stored = one_by_one(tensors, lambda name: True), {}
    for name, tensor in plain.items():
        module, is_expert = name.removesuffix("weight"), ".experts." in name
        if kind == "nvfp4" and is_expert:
            parts, values = modelopt_nvfp4(tensor.float())
            parts["input_scale"] = torch.tensor(1.0)
        elif kind == "nvfp4" and "o_proj" in name:
            parts = {"weight": (tensor * 256).to(FP8), "weight_scale": torch.tensor(1 / 256)}
            values = parts["weight"].float() / 256
        elif kind == "fp8" and (is_expert or "o_proj" in name):
            scales = torch.rand(len(tensor) // 16, tensor.shape[1] // 16) / 256
            parts = {"weight": (tensor * 256).to(FP8), "weight_scale_inv": scales}
            values = parts["weight"].float() * torch.kron(scales, torch.ones(16, 16))
        else:
            stored[name] = tensor
            continue
        stored |= {module + leaf: part for leaf, part in parts.items()}
        plain[name] = values.bfloat16()
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": ["lm_head"]}
    config["quantization_config"] = fp8 if kind == "fp8" else {"quant_method": "modelopt", "ignore": ["lm_head"]}
    # As in a release, most shards hold nothing of the head.
    write_release(folder, config, stored, shards=1)
    (folder / "model.safetensors").unlink()
    files = {name: "b.safetensors" if name.startswith(("mtp.", "lm_head")) else "a.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name].clone() for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    if kind == "nvfp4":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"exclude_modules": ["lm_head"]}}))
    return stored, plain
