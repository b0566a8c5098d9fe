"""Whatever is wrong with a source is named, before any model is built."""

import json
import os

import pytest
import torch

from harness.tiny import random_tensors, text_config, write_checkpoint
from mcore_qwen35 import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights

CONFIG = text_config()
INDEX = "model.safetensors.index.json"
ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture(scope="module")
def tensors():
    return random_tensors(CONFIG)


def open_source(folder, config=CONFIG):
    return HuggingFaceWeights(folder, config, read_architecture(config, "config"), mtp=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mtp.norm.weight": None}, "lacks the tensor mtp.norm.weight"),
        ({"model.layers.2.mlp.experts.down_proj": None}, "lacks the tensor model.layers.2.mlp.experts.down_proj"),
        (
            {"model.layers.4.input_layernorm.weight": torch.ones(32)},
            "more than its config describes: the tensor model.layers.4",
        ),
        (
            {"mtp.layers.1.input_layernorm.weight": torch.ones(32)},
            "more than its config describes: the tensor mtp.layers.1",
        ),
        ({ROUTER: torch.ones(32, 8)}, rf"{ROUTER} .* is \[32, 8\], but its config makes it \[8, 32\]"),
        ({ROUTER: torch.ones(8, 32, dtype=torch.int8)}, f"{ROUTER} is int8 .* no known quantisation"),
        ({ROUTER: torch.ones(8, 32).to(torch.float8_e4m3fn)}, "with no scale"),
        ({ROUTER + "_scale_inv": torch.ones(1, 1)}, "float32 .* with weight_scale_inv"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_missing_extra_or_misshapen_tensor(tmp_path, tensors, changes, message):
    write_checkpoint(
        tmp_path, CONFIG, {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    )
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


def repoint(folder, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][ROUTER] = file
    (folder / INDEX).write_text(json.dumps(index))


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: os.truncate(folder / SHARD, (folder / SHARD).stat().st_size - 1),
            f"{SHARD} is truncated: it has",
        ),
        (lambda folder: os.truncate(folder / SHARD, 20), f"{SHARD} is truncated"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: (folder / SHARD).unlink(), f"Can't read .*{SHARD}"),
        (lambda folder: (folder / INDEX).unlink(), f"no {INDEX}"),
        (lambda folder: (folder / INDEX).write_text("{"), "not valid JSON"),
        (lambda folder: repoint(folder, f"../{folder.name}/{SHARD}"), "outside its folder"),
        (lambda folder: repoint(folder, str(folder / SHARD)), "outside its folder"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_damaged_files(tmp_path, tensors, damage, message):
    damage(write_checkpoint(tmp_path, CONFIG, tensors, shards=2))
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


def test_unknown_quantisation_method(tmp_path, tensors):
    with pytest.raises(UserError, match="'gptq' is not supported"):
        open_source(
            write_checkpoint(tmp_path, CONFIG, tensors), CONFIG | {"quantization_config": {"quant_method": "gptq"}}
        )


def test_pickled_weights_are_never_opened(tmp_path, tensors):
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickles are never opened"):
        open_source(tmp_path)
