"""Damage to a checkpoint's tensors is always noticed, and a frozen tensor is then read from the run's source."""

import contextlib
import json
import os
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint
from harness.scenarios import merged, parallel
from harness.tiny import random_tensors, text_config, write_checkpoint
from mcore_qwen35 import UserError
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.hf.boxes import Box

KEY = "mtp.layers.0.enorm.weight"


def until(iteration):
    return {"train": {"train_iters": iteration}}


@pytest.fixture
def lora(base, tmp_path):
    source = shutil.copytree(base(moe=False)["model"]["path"], tmp_path / "source")
    train = {"trainable": {"language_model": "lora", "mtp": "full"}, "save_interval": 1, "global_batch_size": 2}
    own = {"model": {"path": str(source)}, "data": {"valid": None}, "train": train}
    run = merged(base(), own, into(tmp_path / "run"))
    command("train", run, until(2)).succeeded()
    return run


def read(folder):
    with contextlib.closing(CheckpointTensors(folder)) as tensors:
        values = torch.empty(tensors.index[KEY]["shape"])
        tensors.read_into(KEY, Box.whole(values.shape), values)
    return values


def test_no_flipped_bit_of_a_chunks_directory_gives_other_values_or_a_bare_error(lora, tmp_path):
    folder = tmp_path / "run" / "checkpoints" / "iter_0000002"
    expected = read(folder)
    *_, name, start, length = json.loads((folder / "tensors.json").read_text())[KEY]["chunks"][0]
    refused = 0
    with (folder / name).open("r+b", buffering=0) as file:
        archive = os.pread(file.fileno(), length, start)
        for place in range(archive.index(b"PK\x01\x02"), length):
            for bit in (3, 4):  # They include the flags for a compressed record, and for a folder.
                os.pwrite(file.fileno(), bytes([archive[place] ^ 1 << bit]), start + place)
                try:
                    assert torch.equal(read(folder), expected), (place, bit)
                except UserError:
                    refused += 1
            os.pwrite(file.fileno(), archive[place : place + 1], start + place)
    assert refused > 100


def overwrite_a_few_bytes(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 100)
        file.write(b"damage")


@pytest.mark.parametrize("damage", [overwrite_a_few_bytes, lambda path: os.truncate(path, 100)], ids=["bytes", "cut"])
def test_damage_to_the_shared_frozen_file_is_mended_from_the_source(lora, tmp_path, damage):
    intact = shutil.copytree(tmp_path / "run", tmp_path / "intact")
    damage(next(tmp_path.glob("run/checkpoints/iter_0000002/frozen*")))
    assert "is read instead" in command("export", lora).succeeded().err
    for folder in (tmp_path / "run", intact):
        command("train", lora, until(3), parallel("Etttt|mL"), into(folder)).succeeded()
    shutil.rmtree(tmp_path / "source")
    assert_identical(read_checkpoint(tmp_path / "run"), read_checkpoint(intact))


def test_a_source_that_has_changed_mends_nothing(lora, tmp_path):
    overwrite_a_few_bytes(next(tmp_path.glob("run/checkpoints/iter_0000002/frozen*")))
    write_checkpoint(tmp_path / "source", text_config(moe=False), random_tensors(text_config(moe=False), seed=1))
    command("export", lora).assert_refused("is damaged", "doesn't hold those frozen weights")
