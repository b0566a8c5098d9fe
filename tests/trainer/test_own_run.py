"""A start in a folder that holds a run goes on with that run, or is refused."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
import yaml

from harness.commands import (
    command,
    has_trained,
    in_folder,
    into,
    read_failure,
    read_metrics,
    started_command,
    wait_until,
)
from harness.scenarios import merged, parallel
from harness.tiny import SEQ, random_tensors, text_config, write_checkpoint, write_rows


def until(iteration, **train):
    return {"train": {"train_iters": iteration, **train}}


@pytest.fixture(scope="module")
def small(base):
    return merged(base(moe=False), {"data": {"valid": None}}, until(2, global_batch_size=2, save_interval=1))


@pytest.fixture(scope="module")
def _trained_once(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    command("train", small, into(folder)).succeeded()
    return folder


@pytest.fixture
def trained(_trained_once, tmp_path):
    return shutil.copytree(_trained_once, tmp_path / "run")


def test_two_files_of_one_name_do_not_share_the_default_folder(small, tmp_path):
    for name, iterations in (("a", 2), ("b", 3)):
        (tmp_path / name).mkdir()
        document = merged(small, until(iterations)) | {"output": {}}
        (tmp_path / name / "sft.yaml").write_text(yaml.safe_dump(document))
    in_folder(tmp_path, "train", "a/sft.yaml").succeeded()
    for name in ("train", "export", "generate"):
        in_folder(tmp_path, name, "b/sft.yaml").assert_refused("holds the run of", "a/sft.yaml")
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    in_folder(tmp_path, "train", moved / "sft.yaml", "train.train_iters=3").succeeded()
    assert len(read_metrics(tmp_path / "runs" / "sft")) == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.lr", 1e-3),
        ("optimizer.adam_beta2", 0.9),
        ("mtp.loss", "tv"),
        ("mtp.detach", True),
        ("megatron.hidden_dropout", 0.1),
    ],
)
def test_a_change_to_what_is_learnt_is_refused_unless_it_is_meant(small, trained, key, value):
    section, _, name = key.partition(".")
    changed = merged(small, {section: {name: value}}, into(trained))
    command("train", changed, until(3)).assert_refused(f"{key} was", f"train.change_at_resume={key}")
    command("train", changed, until(2, change_at_resume=key)).assert_refused("no iteration left", key)
    command("train", changed, until(3, change_at_resume=key)).succeeded()
    assert len(read_metrics(trained)) == 3


def test_length_layout_batch_and_logging_change_freely(small, trained):
    command("train", small, until(2, global_batch_size=4), into(trained)).assert_refused("no iteration left")
    free = until(3, global_batch_size=4, log_interval=1, micro_batch_size=2)
    command("train", small, free, parallel("Etttt|mL"), {"optimizer": {"lr": "1e-2"}}, into(trained)).succeeded()


def test_other_weights_under_the_same_path_are_refused(small, tmp_path):
    config = text_config(moe=False)
    run = merged(small, {"model": {"path": str(tmp_path / "model")}}, into(tmp_path / "run"))
    write_checkpoint(tmp_path / "model", config, random_tensors(config))
    command("train", run).succeeded()
    write_checkpoint(tmp_path / "model", config, random_tensors(config, seed=1))
    command("train", run).assert_refused("holds other weights")
    command("train", run, until(3, change_at_resume="model.path")).succeeded()


def test_a_model_that_differs_only_in_its_last_tokens_is_another_model(small, tmp_path):
    config = text_config(moe=False)
    tensors = random_tensors(config)
    run = merged(small, until(0), {"model": {"path": str(tmp_path / "model")}}, into(tmp_path / "run"))
    write_checkpoint(tmp_path / "model", config, tensors)
    command("train", run).succeeded()
    tensors["model.embed_tokens.weight"][-16:-8] += 1
    write_checkpoint(tmp_path / "model", config, tensors)
    command("train", run).assert_refused("holds other weights")


def test_a_run_that_died_before_its_first_save_is_not_decoded_as_the_base_model(small, trained, tmp_path):
    shutil.rmtree(trained / "checkpoints")
    (trained / "status").write_text("failed\n")
    prompts = {"generate": {"prompts": str(write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [1, 2]}]))}}
    command("eval", small, prompts, into(trained)).assert_refused("has trained", "generate.model")


def test_a_finished_branch_does_not_pass_for_one_of_its_parents_later_model(small, trained, tmp_path):
    branch = merged(small, {"model": {"path": str(trained)}}, into(tmp_path / "branch"))
    command("train", branch).succeeded()
    command("train", small, until(3), into(trained)).succeeded()
    command("train", branch).assert_refused("another model", "iter_0000003")


def test_a_models_own_folder_is_no_output_dir(small, tmp_path):
    model = shutil.copytree(small["model"]["path"], tmp_path / "model")
    before = sorted(model.iterdir())
    command("train", small, {"model": {"path": str(model)}}, into(model)).assert_refused("a model's own folder")
    assert sorted(model.iterdir()) == before


def test_an_edited_manifest_is_not_resumed_from(small, trained):
    manifest = trained / "checkpoints" / "iter_0000002" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"consumed_samples": 40}))
    result = command("train", small, until(3), into(trained)).succeeded()
    assert "fails its checksum" in result.err
    assert [row["consumed_samples"] for row in read_metrics(trained)] == [2, 4, 6]


def test_the_default_length_is_refused_where_it_is_many_epochs_and_any_length_is_told_in_epochs(small, tmp_path):
    unsaid = small | {"train": {"global_batch_size": 6}}
    command("train", unsaid, into(tmp_path)).assert_refused("100.0 epochs", "train.epochs")
    assert "2 iterations are 0.20 epochs" in command("train", unsaid, until(2), into(tmp_path)).succeeded().err


def test_a_killed_runs_status_is_not_running(small, tmp_path):
    with started_command("train", small, until(10**5, save_interval=0), into(tmp_path)) as ((process,), _):
        wait_until(has_trained(tmp_path))
        assert (tmp_path / "status").read_text() == "running\n"
        process.kill()
    wait_until(lambda: (tmp_path / "status").read_text() == "failed\n")


def test_a_status_that_a_lost_node_left_is_corrected_by_the_next_start(small, trained):
    (trained / "status").write_text("running\n")
    command("train", small, until(1), into(trained)).assert_refused("below its iteration")
    assert (trained / "status").read_text() == "failed\n"


@pytest.mark.parametrize(
    "url",
    [
        "https://ann:hunter2@127.0.0.1/a.png",
        "s3://ann:a/hunter2@127.0.0.1/a.png",
        "https://127.0.0.1/a.png?token=hunter2",
    ],
)
def test_a_password_in_a_url_is_neither_shown_nor_stored(small, tmp_path, url):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": url}])
    for data in ({"train": url}, {"train": str(rows)}):
        result = command("train", small, {"data": data}, into(tmp_path / "run"), ranks=1)
        result.assert_refused()
        assert "hunter2" not in result.err
    assert "hunter2" not in json.dumps(read_failure(tmp_path / "run"))


def _with_the_usual_umask():
    os.umask(0o022)


@pytest.mark.parametrize(("mode", "others_may_read"), [(0o600, False), (0o644, True)], ids=["private", "public"])
def test_a_cache_is_as_private_as_its_source(small, mode, others_may_read):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private
        folder = Path(name)
        folder.chmod(0o755)
        if not all(parent.stat().st_mode & stat.S_IXOTH for parent in folder.parents):
            pytest.skip("needs a public temporary folder")
        rows = write_rows(folder / "rows.jsonl", [{"input_ids": list(range(SEQ))}])
        rows.chmod(mode)
        run = merged(small, {"data": {"train": str(rows)}}, into(folder / "run"))
        command("prepare", run, prepare=_with_the_usual_umask).succeeded()
        (tokens,) = folder.glob("run/cache/*/tokens.bin")
        for path in (tokens, tokens.parent):
            assert bool(path.stat().st_mode & (stat.S_IROTH | stat.S_IRGRP)) == others_may_read
