"""Tiny Hugging Face checkpoints, spelt as the releases are, and token rows to train them on."""

import json
import random

import torch
from safetensors.torch import save_file

VOCABULARY, SEQ = 96, 24
GDN, ATTENTION = "linear_attention", "full_attention"


def text_config(moe=True, tied=False, layers=(GDN, GDN, GDN, ATTENTION), **changes):
    mlp = {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 16,
    }
    return {
        "model_type": "qwen3_5_moe_text" if moe else "qwen3_5_text",
        "architectures": ["Qwen3_5MoeForCausalLM" if moe else "Qwen3_5ForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": len(layers),
        "layer_types": list(layers),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
        "mtp_num_hidden_layers": 1,
        "tie_word_embeddings": tied,
        **(mlp if moe else {"intermediate_size": 40}),
        **changes,
    }


def one_by_one(tensors, wanted):
    """Splits the fused experts whose names `wanted` accepts."""
    split = {}
    for name, tensor in tensors.items():
        stem, _, leaf = name.rpartition(".")
        if not (stem.endswith(".experts") and wanted(name)):
            split[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else ("down_proj",)
        for index, expert in enumerate(tensor):
            split |= {
                f"{stem}.{index}.{part}.weight": rows
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
            }
    return split


def random_tensors(config, seed=0):
    """transformers' own names and shapes for the model, and for the head those of one attention layer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def shapes(**changes):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | changes))
        return {name: parameter.shape for name, parameter in model.named_parameters()}

    hidden, layer = config["hidden_size"], shapes(num_hidden_layers=1, layer_types=[ATTENTION])
    head = {name.replace("model.", "mtp.", 1): shape for name, shape in layer.items() if "layers" in name}
    head |= {f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in (shapes() | head | {"mtp.fc.weight": (hidden, 2 * hidden)}).items():
        noise = torch.randn(shape, generator=generator)
        centre = 1.0 if name.endswith("linear_attn.norm.weight") else -1.5 if name.endswith("A_log") else 0.0
        tensors[name] = centre + noise * (0.3 if len(shape) == 1 else 0.7 * shape[-1] ** -0.5)
    return tensors


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name].clone() for name in tensors if weight_map[name] == file},
            folder / file,
            {"format": "pt"},
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def write_model(folder, **options):
    config = text_config(**options)
    return write_checkpoint(folder, config, random_tensors(config))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ragged_rows(count, seed=0, longest=SEQ):
    """Rows of every length, with a prompt and scattered holes unsupervised; some have nothing supervised."""
    generator, rows = random.Random(seed), []
    for index in range(count):
        ids = [
            generator.randrange(VOCABULARY) for _ in range(generator.choice([longest, generator.randint(1, longest)]))
        ]
        prompt = len(ids) if index % 7 == 3 else generator.randrange(len(ids) // 2 + 1)
        labels = [-100 if at < prompt or generator.random() < 0.2 else token for at, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": labels})
    return rows
