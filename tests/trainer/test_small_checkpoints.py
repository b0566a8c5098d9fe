"""Frozen tensors are written once, or with `train.save_frozen: false` never."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics, read_safetensors
from harness.compare import assemble, assert_close
from harness.drafters import DFLASH
from harness.ranks import on_ranks
from harness.releases import release, write_release
from harness.scenarios import merged, parallel
from mcore_qwen35.weights.sources.checkpoints import checkpoint_folders, newest_checkpoint
from tests.trainer.test_checkpoints import load_with_megatron, until

LORA = {"train": {"trainable": "lora", "save_interval": 1, "global_batch_size": 2}, "data": {"valid": None}}
REFERRING = {"train": {"save_frozen": False}}


def bytes_on_disk(folder):
    return sum({stat.st_ino: stat.st_size for path in folder.rglob("*") for stat in [path.stat()]}.values())


@pytest.mark.parametrize(("options", "most"), [({}, 1.3), (REFERRING, 0.3)], ids=["linked", "referring"])
def test_three_lora_checkpoints_are_small_and_resume_in_another_layout_and_export(base, tmp_path, options, most):
    model = merged(
        base(moe=False, hidden_size=512, intermediate_size=1024, vocab_size=2048), {"optimizer": {"lr": 1e-3}}
    )
    run = merged(model, LORA, {"lora": {"rank": 2}}, options)
    command("train", run, parallel("Etttt|mL"), until(2), into(tmp_path / "parts")).succeeded()
    command("train", run, parallel(tp=2), until(3, async_save=True), into(tmp_path / "parts")).succeeded()
    folders = checkpoint_folders(tmp_path / "parts")
    size = Path(model["model"]["path"], "model.safetensors").stat().st_size
    assert len(folders) == 3 and bytes_on_disk(tmp_path / "parts" / "checkpoints") < most * size

    alone = shutil.copytree(folders[3], tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "parts")
    command("train", model, LORA, {"lora": {"rank": 2}}, until(3), into(tmp_path / "whole", export=True)).succeeded()
    for name, flags in (("hf", []), ("adapter", ["--adapter"])):
        command("export", run, arguments=["--checkpoint", alone, "--to", tmp_path / name, *flags]).succeeded()
        assert_close(read_safetensors(tmp_path / name), read_safetensors(tmp_path / "whole" / name))


@pytest.mark.versions
def test_megatrons_own_loader_reads_the_linked_tensors(base, tmp_path):
    command("train", base(), until(2, trainable="mtp", save_interval=1), into(tmp_path)).succeeded()
    newest = checkpoint_folders(tmp_path)[2]
    assert [path.stat().st_nlink for path in newest.glob("frozen*")] == [2]
    (held,) = on_ranks(1, load_with_megatron, merged(base(), {"model": {"init": "random"}}), newest)
    weights = {key: tensor for key, tensor in read_checkpoint(tmp_path).items() if not key.startswith("optimizer.")}
    assert_identical(assemble(held), weights)


def without_hard_links():
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    os.link = refuse


def test_a_file_system_without_hard_links_gets_whole_copies(base, tmp_path):
    result = command("train", base(), LORA, parallel(pp=2), until(2), into(tmp_path), prepare=without_hard_links)
    assert "can't be hard-linked" in result.succeeded().err
    shutil.rmtree(checkpoint_folders(tmp_path)[1])
    assert read_checkpoint(tmp_path)["output_layer.weight"].isfinite().all()


@pytest.fixture
def referring(base, tmp_path):
    """A run in fp32 that refers to a bf16 release of its own, after one iteration."""
    source = write_release(tmp_path / "source", *release("qwen3.5-moe"))
    run = merged(base(), LORA, REFERRING, {"model": {"path": str(source)}}, into(tmp_path / "run"))
    command("train", run, until(1)).succeeded()
    return run


def test_a_source_whose_last_byte_of_a_tensor_has_changed_is_refused(referring, tmp_path):
    config, tensors = release("qwen3.5-moe")
    name = "model.language_model.layers.2.mlp.experts.down_proj"
    kept = read_safetensors(tmp_path / "source")
    kept[name][-1, -1, -1] += 1
    write_release(tmp_path / "source", config, {key: kept[key] for key in tensors})
    command("train", referring, until(2)).assert_refused("holds other weights than the run began from")
    insisting = {"train": {"change_at_resume": "model.path"}}
    for words in (("train", referring, until(2), insisting), ("export", referring)):
        command(*words).assert_refused(f"tensor {name} has changed", "train.save_frozen: false")
    assert len(read_metrics(tmp_path / "run")) == 1 and not (tmp_path / "run" / "hf").exists()


def test_a_source_may_move_and_be_sharded_anew_but_not_go(referring, tmp_path):
    moved = write_release(
        tmp_path / "moved", release("qwen3.5-moe")[0], read_safetensors(tmp_path / "source"), shards=2
    )
    before = read_checkpoint(tmp_path / "run")
    shutil.rmtree(tmp_path / "source")
    command("export", referring).assert_refused("is gone", "--source")
    command("export", referring, arguments=["--source", moved]).succeeded()
    command("train", referring, until(2, save_frozen=True), {"model": {"path": str(moved)}}).succeeded()
    shutil.rmtree(moved)
    assert torch.equal(read_checkpoint(tmp_path / "run")["output_layer.weight"], before["output_layer.weight"])
    assert newest_checkpoint(tmp_path / "run").manifest.format_version == 1


@pytest.mark.parametrize("kind", [DFLASH, {"train": {"trainable": "mtp"}, "model": {"dtype": "bfloat16"}}], ids=str)
def test_a_run_can_stop_saving_its_frozen_tensors_at_a_resume(base, tmp_path, kind):
    for name, later in (("whole", {}), ("small", REFERRING)):
        command("train", base(), LORA, kind, until(1), into(tmp_path / name)).succeeded()
        command("train", base(), LORA, kind, later, until(2), into(tmp_path / name)).succeeded()
    assert not list(checkpoint_folders(tmp_path / "small")[2].glob("frozen*"))
    assert_identical(read_checkpoint(tmp_path / "small"), read_checkpoint(tmp_path / "whole"))


def test_frozen_tensors_that_no_source_holds_are_not_left_out(base, tmp_path):
    command("train", base(), until(1), into(tmp_path / "tuned")).succeeded()
    for start, words in (
        ({"path": str(tmp_path / "tuned")}, "name the export"),
        ({"init": "random"}, "began at random"),
    ):
        command("train", base(), LORA, REFERRING, {"model": start}, into(tmp_path / "run")).assert_refused(words)


def test_an_adapter_that_goes_on_training_is_not_merged_into_the_tensors_that_are_referred_to(base, tmp_path):
    command("train", base(), LORA, until(1), into(tmp_path / "first", export=True)).succeeded()
    start = {"model": {"path": str(tmp_path / "first" / "adapter")}, "lora": {"targets": ["attention"]}}
    for name, options in (("whole", {}), ("small", REFERRING)):
        command("train", base(), LORA, start, options, until(1), into(tmp_path / name)).succeeded()
    assert_identical(read_checkpoint(tmp_path / "small"), read_checkpoint(tmp_path / "whole"))


def test_the_frozen_router_of_a_new_head_is_not_taken_for_the_sources(base, tmp_path):
    own = {"model": {"init_mtp": "random"}, "train": {"trainable": {"language_model": "frozen", "router": "frozen"}}}
    command("train", base(), own, REFERRING, into(tmp_path)).assert_refused("began at random")
