"""The small models and the rows that the cases train on. All are made here from seeds."""

import json
import math
import random
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from mcore_qwen35.model.architecture.presets import RELEASES, config_with_tower
from mcore_qwen35.planner.gpu_check.reference import IGNORE, Row, WholeModel

_SMALL_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "vocab_size": 512,
    "eos_token_id": 0,
    "num_attention_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    # All experts are active. A token that rounding sent to another would move the gradients more than most faults do.
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    # With the usual epsilon, GDN's norm magnifies the rounding in a random model's outputs that are near zero.
    "rms_norm_eps": 1e-3,
}
# It keeps the releases' head sizes, so that the same kernels are chosen.
SMALL_MODEL: dict[str, Any] = RELEASES["Qwen3.5-35B-A3B"] | _SMALL_SIZES
# On a GPU, rows end on both sides of the kernels' chunks of 64. Anywhere else, that many tokens would take minutes.
_LONG_ROWS = (128, 63, 65, 3, 128, 100, 17, 64)
_SHORT_ROWS = (32, 7, 9, 3, 20, 5, 4, 4)
_PACK_UNIT = 32  # FP8 needs a multiple of 16 tokens on each of two CP ranks.
_IMAGE_TOKEN = 511
_IMAGE_SIDE = 64  # pixels, which make 4 tokens

Config = dict[str, dict[str, Any]]


def merged(*configs: Config) -> Config:
    """Returns a run's config with the keys of all of these. A later one wins."""
    result: Config = {}
    for config in configs:
        for section, keys in config.items():
            result[section] = result.get(section, {}) | keys
    return result


def fill_at_random(model: WholeModel) -> None:
    """No weight keeps a neutral value, such as a norm's 1, that would hide its being misread."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        deviation = 0.3 if weight.dim() == 1 else 0.7 * weight.shape[-1] ** -0.5
        if name.endswith("embed_tokens.weight"):
            deviation = 1.0  # Each layer then changes the hidden state only in part, as a trained one does.
        mean = 0.0
        if name.endswith("linear_attn.norm.weight"):
            mean = 1.0
        if name.endswith("A_log"):
            mean = -1.5
        weight.data.copy_(mean + deviation * torch.randn(weight.shape, generator=generator))


def random_rows(lengths: Sequence[int], vocabulary: int) -> list[Row]:
    """The first quarter of each row is a prompt, which is not supervised."""
    generator = random.Random(0)
    rows = []
    for length in lengths:
        ids = generator.choices(range(vocabulary), k=length)
        rows.append({"input_ids": ids, "labels": [IGNORE] * (length // 4) + ids[length // 4 :]})
    return rows


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_config(folder: Path, config: dict[str, Any]) -> str:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


class Samples:
    """Writes the files when a case first asks for them. Several threads may."""

    def __init__(self, folder: Path, has_long_rows: bool) -> None:
        self._folder = folder
        lengths = _LONG_ROWS if has_long_rows else _SHORT_ROWS
        self.rows = random_rows(lengths, _IMAGE_TOKEN)
        self.longest_row = max(lengths)
        pack_length = _PACK_UNIT * math.ceil(sum(lengths) / _PACK_UNIT)
        # Each step has all the rows: one by one, or in one pack that it takes twice.
        self.unpacked: Config = {
            "data": {"packing": False, "seq_length": self.longest_row},
            "train": {"global_batch_size": len(lengths)},
        }
        self.packed: Config = {"data": {"packing": True, "seq_length": pack_length}, "train": {"global_batch_size": 2}}
        # transformers changes torch's default dtype while it builds a model, so only one thread uses it at a time.
        self.lock = threading.RLock()

    def text_run(self) -> Config:
        """Returns the keys of a run that name the small model and the rows."""
        with self.lock:
            return self._text_run

    def image_run(self) -> Config:
        """Returns the same for a model with a vision tower, whose weights are our own random ones."""
        with self.lock:
            return self._image_run

    def reference(self, dtype: torch.dtype) -> WholeModel:
        """Returns a new copy of the small model in transformers."""
        with self.lock:
            model = WholeModel(SMALL_MODEL, dtype)
            model.load_state_dict(self.weights())
        return model

    def weights(self) -> dict[str, torch.Tensor]:
        return load_file(Path(self.text_run()["model"]["path"]) / "model.safetensors")

    @cached_property
    def _text_run(self) -> Config:
        model = WholeModel(SMALL_MODEL, torch.float32)
        fill_at_random(model)
        path = write_config(self._folder / "model", SMALL_MODEL)
        save_file(model.state_dict(), Path(path) / "model.safetensors", {"format": "pt"})
        data = {"train": write_rows(self._folder / "rows.jsonl", self.rows), "cache_dir": str(self._folder / "cache")}
        return {"model": {"path": path}, "data": data}

    @cached_property
    def _image_run(self) -> Config:
        from PIL import Image

        config: dict[str, Any] = config_with_tower("Qwen3.5-35B-A3B") | {"image_token_id": _IMAGE_TOKEN}
        config["text_config"] |= _SMALL_SIZES
        config["vision_config"] |= {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": SMALL_MODEL["hidden_size"],
        }
        path = write_config(self._folder / "seeing", config)
        pixels = {"shortest_edge": _IMAGE_SIDE**2, "longest_edge": 4 * _IMAGE_SIDE**2}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "size": pixels}
        (Path(path) / "preprocessor_config.json").write_text(json.dumps(processor))
        rows = []
        for number, row in enumerate(self.rows[:2]):
            shape = (_IMAGE_SIDE, _IMAGE_SIDE * (1 + number), 3)
            image = self._folder / f"{number}.png"
            Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)).save(image)
            ids = row["input_ids"]
            rows.append({"input_ids": [*ids[:5], _IMAGE_TOKEN, *ids[5:]], "images": [image.name]})
        data = {"train": write_rows(self._folder / "images.jsonl", rows), "cache_dir": str(self._folder / "cache")}
        return {"model": {"path": path, "init": "random"}, "data": data}
