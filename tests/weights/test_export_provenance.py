"""An export says what it came from, takes no other's place, and copies only what the run began with."""

import json
import os
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_safetensors
from harness.releases import release, write_release
from harness.scenarios import merged, parallel
from harness.tiny import write_rows
from tests.weights.test_quantised import quantised_release

BF16 = {"model": {"dtype": "bfloat16"}}


def until(iteration, **train):
    return {"train": {"train_iters": iteration, **train}}


def record(export):
    return json.loads((export / ".export.json").read_text())


@pytest.fixture(scope="module")
def small(base):
    return merged(base(moe=False), {"data": {"valid": None}}, until(2, global_batch_size=2, save_interval=1))


@pytest.fixture(scope="module")
def _exported_once(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    command("train", small, into(folder, export=True)).succeeded()
    return folder


@pytest.fixture
def exported(_exported_once, tmp_path):
    return shutil.copytree(_exported_once, tmp_path / "run")


def test_an_older_checkpoint_never_stands_in_for_a_damaged_one(small, exported, tmp_path):
    before = read_safetensors(exported / "hf")
    prompts = {"generate": {"prompts": str(write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [1]}]))}}
    os.truncate(exported / "checkpoints" / "iter_0000002" / "tensors.json", 9)
    for name in ("export", "generate"):
        command(name, small, prompts, into(exported)).assert_refused("iter_0000002 is half-written", "iter_0000001")
    os.truncate(exported / "checkpoints" / "iter_0000001" / "tensors.json", 9)
    for name in ("generate", "eval"):
        command(name, small, prompts, into(exported)).assert_refused("No other is whole")
    shutil.rmtree(exported / "checkpoints")
    command("eval", small, prompts, into(exported)).assert_refused("checkpoints are gone")
    assert_identical(read_safetensors(exported / "hf"), before)


def test_a_later_export_or_another_runs_is_replaced_only_when_asked(small, exported, tmp_path):
    older = ["--checkpoint", exported / "checkpoints" / "iter_0000001"]
    command("export", small, into(exported), arguments=older).assert_refused("iteration 2", "--overwrite")
    command("train", small, until(3), into(tmp_path / "other")).succeeded()
    elsewhere = ["--to", exported / "hf"]
    command("export", small, into(tmp_path / "other"), arguments=elsewhere).assert_refused("another run's export")
    assert record(exported / "hf")["iteration"] == 2
    command("export", small, into(exported), arguments=[*older, "--overwrite"]).succeeded()
    assert record(exported / "hf")["checkpoint"] == str(older[1])
    command("export", small, into(exported)).succeeded()
    assert record(exported / "hf")["iteration"] == 2


def test_training_on_moves_a_stale_export_out_of_the_way(small, tmp_path):
    command("train", small, until(0), into(tmp_path, export=True)).succeeded()
    command("train", small, until(1), into(tmp_path)).succeeded()
    assert not (tmp_path / "hf").exists() and record(tmp_path / "hf.iter_0000000")["iteration"] == 0
    command("export", small, into(tmp_path)).succeeded()
    command("train", small, until(1), into(tmp_path)).succeeded()
    assert (tmp_path / "hf").exists()
    command("train", small, until(2), into(tmp_path)).succeeded()
    assert not (tmp_path / "hf").exists() and record(tmp_path / "hf.iter_0000001")["iteration"] == 1


@pytest.mark.parametrize("trainable", ["mtp", {"mtp": "frozen"}, {"language_model": "lora", "mtp": "frozen"}], ids=str)
def test_a_bf16_run_exports_an_fp32_sources_frozen_tensors_exactly(small, tmp_path, trainable):
    source = shutil.copytree(small["model"]["path"], tmp_path / "source")
    run = merged(small, BF16, {"model": {"path": str(source)}}, until(1, trainable=trainable), into(tmp_path / "run"))
    command("train", run, into(tmp_path / "run", export=True)).succeeded()
    before, after = read_safetensors(source), read_safetensors(tmp_path / "run" / "hf")
    frozen = [name for name in before if name.startswith("mtp.") != (trainable == "mtp")]
    assert_identical({name: after[name] for name in frozen}, {name: before[name] for name in frozen})
    assert (
        not torch.equal(*(each["model.layers.0.mlp.up_proj.weight"] for each in (before, after))) or trainable == "mtp"
    )
    shutil.rmtree(source)
    command("export", run).assert_refused("rounded to bfloat16", "--source", "--rounded")
    command("export", run, arguments=["--rounded"]).succeeded()


def test_converting_an_fp32_source_is_exact_under_the_default_dtype(small, tmp_path):
    command("train", small, BF16, until(0), into(tmp_path, export=True)).succeeded()
    assert_identical(
        read_safetensors(tmp_path / "hf"),
        read_safetensors(shutil.copytree(small["model"]["path"], tmp_path / "source")),
    )


def change_last_byte(folder, wanted):
    from mcore_qwen35.weights.hf.tensor_files import list_tensors

    tensor = max((held for name, held in list_tensors(folder).items() if wanted(name)), key=lambda held: held.num_bytes)
    assert tensor.num_bytes > 1024
    with tensor.path.open("r+b") as file:
        file.seek(tensor.start + tensor.num_bytes - tensor.dtype.itemsize)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("prefix", ["mtp.", "model.visual.", "quantised trunk"])
def test_a_copied_tensor_that_changed_past_its_first_bytes_is_refused(small, tmp_path, prefix):
    source = tmp_path / "source"
    if prefix == "quantised trunk":
        quantised_release(source, "fp8")
        own = merged(until(1, trainable="mtp"), BF16)
        prefix = "model."
    else:
        write_release(source, *release("qwen3.5-dense"))
        own = merged(until(1), {"mtp": {"num_steps": 0}})
    run = merged(small, own, {"model": {"path": str(source)}}, parallel(pp=2), into(tmp_path / "run"))
    command("train", run).succeeded()
    intact = shutil.copytree(source, tmp_path / "intact")
    change_last_byte(source, lambda name: name.startswith(prefix))
    command("export", run).assert_refused("now holds others")
    command("export", run, arguments=["--source", intact]).succeeded()
