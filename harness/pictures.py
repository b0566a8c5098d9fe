"""A tiny model with a vision tower, image files, and transformers' whole model as the reference for them."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F

from harness.reference import Reference
from harness.releases import release
from harness.tiny import SEQ, VOCABULARY, write_checkpoint

IMAGE = VOCABULARY - 1
# A token is 4 x 4 pixels, and an image has up to 12.
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 16, "longest_edge": 192},
    "patch_size": 2,
    "image_mean": [0.5, 0.4, 0.5],
    "image_std": [0.5, 0.5, 0.3],
}


def write_seeing_model(folder, family="qwen3.5-moe", image_token_id=IMAGE, **sizes):
    config, tensors = release(family, **sizes)
    generator = torch.Generator().manual_seed(1)
    for name in [name for name in tensors if "visual" in name]:
        noise = torch.randn(tensors[name].shape, generator=generator)
        tensors[name] = noise * 0.3 + ("norm" in name and name.endswith("weight"))
    config["text_config"]["dtype"] = "float32"
    write_checkpoint(folder, config | {"image_token_id": image_token_id}, {k: v.float() for k, v in tensors.items()})
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def picture(width, height, seed=0):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_pictures(folder):
    """Of 6, 6, 1 and, once scaled down, 12 tokens."""
    sizes = {"wide.png": (12, 8), "tall.jpg": (9, 13), "dot.png": (3, 3), "large.webp": (64, 48)}
    for seed, (name, size) in enumerate(sizes.items()):
        picture(*size, seed).save(folder / name)
    return list(sizes)


def pictured_rows(folder):
    """Token rows with a placeholder for each image. Images begin and end rows, touch, and cross any share's edge."""
    wide, tall, dot, large = write_pictures(folder)
    generator = random.Random(0)
    plans = [[3, wide, 9], [SEQ], [4], [wide, 2, tall, 6], [2, large, 10], [5, dot, 4, tall], [7], [9]]
    plans += [[1, dot, 1, dot, 3], [6], [11], [8], [5], [3, tall, 4], [SEQ], [10, wide, 3]]
    return [
        {
            "input_ids": [
                token
                for part in plan
                for token in ([IMAGE] if isinstance(part, str) else generator.choices(range(IMAGE), k=part))
            ],
            "images": [part for part in plan if isinstance(part, str)],
        }
        for plan in plans
    ]


class SeeingReference(Reference):
    def __init__(self, folder):
        from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

        super().__init__(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def inputs(self, row, folder):
        """As transformers' processor gives them."""
        from transformers.image_utils import load_image

        ids, placeholder, seen = row["input_ids"], self.model.config.image_token_id, {}
        if row.get("images"):
            seen = self.processor([load_image(str(folder / name)) for name in row["images"]], return_tensors="pt")
            sizes = iter((seen["image_grid_thw"].prod(-1) // 4).tolist())
            ids = [token for held in ids for token in [held] * (next(sizes) if held == placeholder else 1)]
        ids = torch.tensor([ids])
        return {"input_ids": ids, "mm_token_type_ids": (ids == placeholder).int(), **seen}

    def seen_states(self, inputs):
        """The merged embeddings, the normed hidden states, and the M-RoPE positions."""
        states = self.model.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        positions, _ = self.model.model.get_rope_index(
            inputs["input_ids"], inputs["mm_token_type_ids"], inputs.get("image_grid_thw")
        )
        return states[0], states[-1], positions

    def seen_logits(self, inputs):
        """The model's [seq, vocabulary], and the head's, which is fed the merged embeddings."""
        merged, hidden, positions = self.seen_states(inputs)
        drafted = self.head.forward_layer(0, hidden[:, :-1], positions[..., :-1], None, inputs_embeds=merged[:, 1:])
        return self.model(**inputs, use_cache=False).logits[0], self.model.lm_head(drafted)[0]

    def losses(self, rows):
        """`rows` are `inputs`. No image's token is a target."""
        pairs = [[], []]
        for inputs in rows:
            labels = inputs["input_ids"].where(inputs["mm_token_type_ids"] == 0, -100)[0]
            for ahead, logits in enumerate(self.seen_logits(inputs), start=1):
                pairs[ahead - 1].append((logits[: len(labels) - ahead], labels[ahead:]))
        return [F.cross_entropy(*map(torch.cat, zip(*listed, strict=True))) for listed in pairs]
