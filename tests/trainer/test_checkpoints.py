"""Saving, resuming and branching, through the `train` command."""

import contextlib
import functools
import json
import os
import random
import shutil
import signal

import psutil
import pytest
import torch

from harness.commands import (
    assert_identical,
    command,
    has_trained,
    into,
    read_checkpoint,
    read_metrics,
    started_command,
    wait_until,
)
from harness.compare import assemble, assert_close
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel, start_trainer, without_times
from harness.tiny import random_tensors, text_config, write_checkpoint, write_rows
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.sources.checkpoints import checkpoint_folders, newest_checkpoint

versions = pytest.mark.versions
BF16 = {"model": {"dtype": "bfloat16"}}


def until(iteration, **train):
    return {"train": {"train_iters": iteration, **train}}


@pytest.fixture(scope="module")
def short(base):
    """Shuffled and packed, so that the place in the data matters.

    At the other tests' learning rate, 30 steps amplify rounding until even two uninterrupted layouts differ by 1e-1.
    """
    changes = {
        "data": {"shuffle": True, "packing": True, "valid": None},
        "train": {"global_batch_size": 4},
        "optimizer": {"lr": 1e-3},
    }
    return lambda **model: merged(base(**model), changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`finished(*documents)`: the output folder of that run, trained once."""

    @functools.cache
    def run(text):
        folder = tmp_path_factory.mktemp("run")
        command("train", json.loads(text), into(folder)).succeeded()
        return folder

    return lambda *documents: run(json.dumps(merged(*documents), sort_keys=True))


@pytest.fixture
def stopped(finished, short, tmp_path):
    """A copy of a run that has done two iterations."""
    return shutil.copytree(finished(short(), until(2, save_interval=1)), tmp_path / "run")


def weights_of(folder):
    return {key: tensor for key, tensor in read_checkpoint(folder).items() if not key.startswith("optimizer.")}


def assert_same_run(folder, expected):
    assert_identical(read_checkpoint(folder), read_checkpoint(expected))
    assert [without_times(row) for row in read_metrics(folder)] == [
        without_times(row) for row in read_metrics(expected)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"megatron": {"hidden_dropout": 0.1}, "optimizer": {"lr_warmup_iters": 3}},
        # Tied with `mL`, Megatron's GPTModel keeps an unused output weight that it then can't save.
        merged(BF16, parallel("Ett|tt|mL")),
        # With the distributed optimizer, Megatron's own loading would share one step count among all parameters.
        pytest.param(
            merged(BF16, parallel("Ett|tt|m|L", 2, ep=2), {"ddp": {"overlap_param_gather": True}}), marks=versions
        ),
        merged(parallel("Etttt||mL"), {"train": {"trainable": "mtp", "async_save": True}}),
    ],
    ids=["dropout", "bf16-tied-mL", "bf16-distributed-optimizer", "head-only-async"],
)
def test_resumed_run_equals_the_uninterrupted_one_to_the_bit(short, finished, tmp_path, options):
    for last in (2, 4):
        result = command("train", short(tied=True), options, until(last), into(tmp_path)).succeeded()
    assert "Resuming" in result.out and "Changed at resume: train.train_iters from 2 to 4" in result.err
    assert_same_run(tmp_path, finished(short(tied=True), options, until(4)))


@versions
def test_resumes_in_other_layouts_parallel_sizes_and_optimizers(short, finished, tmp_path):
    plain = {"optimizer": {"use_distributed_optimizer": False}}
    arrangements = [
        parallel("Etttt|mL", tp=2, ep=2),
        parallel(world=2, cp=2),
        merged(parallel(tp=2, etp=2, world=4), plain),
        parallel("Etttt|m|L"),
    ]
    for last, arrangement in enumerate(arrangements, start=1):
        command("train", short(tied=True), arrangement, until(last), into(tmp_path)).succeeded()
    assert_close(weights_of(tmp_path), weights_of(finished(short(tied=True), until(4))), 1e-5)
    assert_close(read_checkpoint(tmp_path), read_checkpoint(finished(short(tied=True), until(4))))


@pytest.mark.te
def test_resumes_in_the_other_backend(short, finished, tmp_path):
    engine = {"model": {"backend": "transformer_engine"}}
    for last, options in enumerate(
        [merged(engine, parallel(tp=2, ep=2)), {}, merged(engine, parallel(tp=2, etp=2)), {}], start=1
    ):
        command("train", short(), options, until(last), into(tmp_path)).succeeded()
    assert_close(weights_of(tmp_path), weights_of(finished(short(), until(4))), 1e-5)


def count_moments(kill_at, victim):
    """Counts this rank's moments, in and between steps and saves, and has the kernel end it at one of them."""
    from mcore_qwen35.pipeline import replicas
    from mcore_qwen35.trainer.checkpoint import saving
    from mcore_qwen35.trainer.monitoring import metrics

    passed = 0

    def watched(function):
        def call(*arguments, **keywords):
            nonlocal passed
            passed += 1
            if passed == kill_at and (int(os.environ["RANK"]) == victim or function.__name__ in ("publish", "rmtree")):
                os.kill(os.getpid(), signal.SIGKILL)
            passed -= passed == kill_at
            return function(*arguments, **keywords)

        return call

    for owner, name in [
        (replicas, "sum_replica_gradients"),
        (metrics.MetricsLog, "write"),
        (saving, "write_pieces"),
        (os, "fsync"),
        (saving, "write_index"),
        (saving, "publish"),
        (saving.Saver, "_delete_old"),
        (shutil, "rmtree"),
    ]:
        setattr(owner, name, watched(getattr(owner, name)))


@pytest.mark.parametrize("layouts", [["Etttt|mL"], ["Etttt|mL", "Ett|ttm|L"]], ids=["same-layout", "changing-layout"])
def test_killed_at_20_seeded_moments_a_run_ends_as_if_it_never_was(short, finished, tmp_path, layouts):
    generator, caught_saving = random.Random(len(layouts)), 0
    document = merged(short(tied=True), until(30, save_interval=1, keep_checkpoints=1, global_batch_size=2))
    for kill in range(20):
        options = merged(parallel(layouts[kill % len(layouts)]), {"train": {"async_save": generator.random() < 0.5}})
        prepare = functools.partial(count_moments, generator.randint(1, 26), victim=int(generator.random() < 0.2))
        with started_command("train", document, options, into(tmp_path), prepare=prepare) as (processes, result):
            result()
            wait_until(lambda: -signal.SIGKILL in [process.exitcode for process in processes])
        caught_saving += any(path.suffix for path in (tmp_path / "checkpoints").glob("iter_*"))
    assert caught_saving >= 5
    assert 0 < newest_checkpoint(tmp_path).manifest.iteration < 30
    command("train", document, parallel(layouts[0]), into(tmp_path)).succeeded()
    expected = finished(document, parallel("Etttt|mL"))
    assert [row["iteration"] for row in read_metrics(tmp_path)] == list(range(1, 31))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["iter_0000030"]
    if len(layouts) == 1:
        assert_same_run(tmp_path, expected)
    assert_close(weights_of(tmp_path), weights_of(expected), 1e-5)


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0)])
def test_a_signal_to_one_rank_saves_all_and_ends_resumable(short, tmp_path, number, rank):
    with started_command("train", short(), parallel("Etttt|m|L"), until(10_000), into(tmp_path)) as (processes, result):
        wait_until(has_trained(tmp_path))
        command("train", short(), into(tmp_path)).assert_refused("another run is writing")
        os.kill(processes[rank].pid, number)
        assert result().status == 75
    assert (tmp_path / "status").read_text() == "resumable\n"
    reached = read_metrics(tmp_path)[-1]["iteration"]
    assert newest_checkpoint(tmp_path).manifest.iteration == reached
    command("train", short(), until(reached + 1), into(tmp_path)).succeeded()
    assert (tmp_path / "status").read_text() == "finished\n"


def test_run_ends_resumable_when_its_time_is_up(short, tmp_path):
    result = command("train", short(), until(50, exit_duration_in_mins=1e-6, async_save=True), into(tmp_path))
    assert (result.status, list(checkpoint_folders(tmp_path))) == (75, [1])


def test_keeps_the_newest_and_every_retained_checkpoint_and_one_that_is_being_read(short, stopped):
    with contextlib.closing(CheckpointTensors(checkpoint_folders(stopped)[1])):
        command(
            "train", short(), until(9, save_interval=1, keep_checkpoints=2, save_retain_interval=3), into(stopped)
        ).succeeded()
    assert list(checkpoint_folders(stopped)) == [1, 3, 6, 8, 9]


@pytest.mark.parametrize("damage", ["truncated", "no-manifest"])
def test_half_written_checkpoint_is_passed_over_with_a_warning(short, finished, stopped, damage):
    newest = checkpoint_folders(stopped)[2]
    os.truncate(next(newest.glob("*.distcp")), 100) if damage == "truncated" else (newest / "checkpoint.json").unlink()
    (stopped / "checkpoints" / "iter_0000003.partial").mkdir()
    result = command("train", short(), until(4, save_interval=1), into(stopped)).succeeded()
    assert "iter_0000002 is half-written" in result.err and "iter_0000003.partial is a half-written" in result.err
    assert_same_run(stopped, finished(short(), until(4)))


def with_a_full_disk():
    import resource

    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("behind", [False, True], ids=["sync", "async"])
def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(short, stopped, behind):
    before = read_checkpoint(stopped)
    documents = short(), parallel(pp=2), until(3, keep_checkpoints=1, async_save=behind), into(stopped)
    command("train", *documents, prepare=with_a_full_disk).assert_refused(
        "File too large", "iter_0000002 is whole", status=1
    )
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["iter_0000001", "iter_0000002"]
    assert_identical(read_checkpoint(stopped), before)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": {"seq_length": 32}}, "data.seq_length was 24 and is now 32"),
        ({"data": {"shuffle": False}}, "data.shuffle"),
        ({"train": {"seed": 1}}, "train.seed"),
        ({"train": {"train_iters": 1}}, "below its iteration"),
        ({"mtp": {"num_steps": 0}}, "mtp.num_steps"),
        (BF16, "model.dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_change_that_would_make_another_run_is_refused(short, stopped, change, named):
    before = (stopped / "config.yaml").read_text(), read_metrics(stopped)
    command("train", short(), change, into(stopped)).assert_refused("Can't resume", named)
    assert ((stopped / "config.yaml").read_text(), read_metrics(stopped)) == before


def test_other_model_or_data_is_refused_but_the_same_ones_may_move(short, stopped, tmp_path, rows):
    def resume(**paths):
        moved = {section: {"path" if section == "model" else "train": str(path)} for section, path in paths.items()}
        return command("train", short(), moved, into(stopped))

    resume(model=short(tied=True)["model"]["path"]).assert_refused("another model", "tie_word_embeddings")
    resume(
        model=write_checkpoint(tmp_path / "other", text_config(), random_tensors(text_config(), seed=1))
    ).assert_refused("other weights")
    resume(data=write_rows(tmp_path / "other.jsonl", rows[::-1])).assert_refused("the training data")
    resharded = write_checkpoint(tmp_path / "moved", text_config(), random_tensors(text_config()), shards=3)
    assert (
        "Changed at resume: model.path"
        in resume(model=resharded, data=write_rows(tmp_path / "moved.jsonl", rows)).succeeded().err
    )


def test_checkpoint_of_a_later_format_is_refused_not_passed_over(short, stopped):
    manifest = checkpoint_folders(stopped)[2] / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    command("train", short(), into(stopped), ranks=1).assert_refused("format version 99")


def test_going_back_inside_the_same_folder_is_refused(short, stopped):
    earlier = {"model": {"path": str(checkpoint_folders(stopped)[1])}}
    command("train", short(), earlier, into(stopped)).assert_refused("iter_0000001, which the run did not begin from")


def test_run_whose_checkpoints_are_all_damaged_does_not_start_again(short, stopped):
    for folder in checkpoint_folders(stopped).values():
        (folder / "tensors.json").unlink()
    command("train", short(), into(stopped)).assert_refused("tensors.json is missing", "No other is whole")
    assert len(read_metrics(stopped)) == 2


@pytest.mark.parametrize("pattern", ["*.distcp", "tensors.json"])
def test_changed_bytes_in_a_checkpoint_are_noticed(short, stopped, pattern):
    folder = checkpoint_folders(stopped)[2]
    *_, start, length = json.loads((folder / "tensors.json").read_text())["output_layer.weight"]["chunks"][0]
    with next(folder.glob(pattern)).open("r+b") as file:
        file.seek(start + length // 2 if "distcp" in pattern else 500)
        file.write(b"1111")
    command("export", short(), into(stopped)).assert_refused("is damaged")


def test_linked_checkpoint_and_a_config_of_the_users_own_are_left_whole(short, stopped, tmp_path):
    archived = checkpoint_folders(stopped)[1].rename(tmp_path / "archived")
    (stopped / "checkpoints" / "iter_0000001").symlink_to(archived)
    (stopped / "config.yaml").write_text("# mine")
    command("train", short(), until(3, keep_checkpoints=1), into(stopped)).succeeded()
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["iter_0000003"]
    assert (archived / "checkpoint.json").exists() and (stopped / "config.yaml").read_text() == "# mine"


def see_only_the_first_checkpoint_on_rank_1(parent):
    from mcore_qwen35.weights.sources import checkpoints as checkpoint_folder

    listed = checkpoint_folder.checkpoint_folders
    if os.environ["RANK"] == "1":
        checkpoint_folder.checkpoint_folders = lambda folder: {1: listed(folder)[1]} if folder == parent else {}


def test_ranks_that_branch_from_different_checkpoints_of_a_live_run_are_refused(short, stopped, tmp_path):
    documents = short(), parallel(pp=2), {"model": {"path": str(stopped)}}, into(tmp_path / "branch")
    prepare = functools.partial(see_only_the_first_checkpoint_on_rank_1, stopped)
    command("train", *documents, prepare=prepare).assert_refused("Rank 1 found other weights")


def test_branch_goes_on_with_the_optimizer_or_starts_a_new_one(short, finished, tmp_path, rows):
    in_order = {"data": {"shuffle": False, "packing": False}}
    parent = shutil.copytree(finished(short(), in_order, until(2)), tmp_path / "parent")
    rest = {"data": {"train": str(write_rows(tmp_path / "rest.jsonl", rows[8:]))}}
    for name, with_optimizer in (("with", True), ("without", False)):
        branch = {"model": {"path": str(parent), "load_optimizer": with_optimizer}}
        command("train", short(), in_order, rest, branch, until(1), into(tmp_path / name)).succeeded()
    expected = finished(short(), in_order, until(3))
    assert_identical(read_checkpoint(tmp_path / "with"), read_checkpoint(expected))
    assert read_metrics(tmp_path / "without")[0]["lm_loss"] == read_metrics(expected)[2]["lm_loss"]
    assert not torch.equal(*(weights_of(folder)["output_layer.weight"] for folder in (tmp_path / "without", expected)))

    shutil.rmtree(parent)
    command("train", short(), in_order, rest, branch, until(2), into(tmp_path / "without")).succeeded()


def load_with_megatron(document, folder):
    from megatron.core import dist_checkpointing

    from harness.scenarios import held_weights

    trainer, _ = start_trainer(document)
    (stage,) = trainer.stages
    state = {name: entry for name, entry in stage.sharded_state_dict().items() if "_extra_state" not in name}
    stage.load_state_dict(dist_checkpointing.load(state, str(folder)), strict=False)
    return held_weights(trainer)


@versions
def test_megatrons_own_loader_reads_our_checkpoint(short, stopped):
    document = merged(short(), {"model": {"init": "random"}}, parallel("Etttt|mL", tp=2, ep=2))
    held = on_ranks(4, load_with_megatron, document, checkpoint_folders(stopped)[2])
    assert_identical(assemble([part for parts in held for part in parts]), weights_of(stopped))


def forbid_new_processes():
    """Before 0.20, Megatron's first save spawns one that imports the main module again, and outlives a hard exit."""
    from mcore_qwen35.trainer.checkpoint import saving

    publish = saving.publish

    def publish_if_childless(*arguments):
        assert not psutil.Process().children()
        publish(*arguments)

    saving.publish = publish_if_childless


@versions
def test_saving_starts_no_process(short, tmp_path):
    command("train", short(), until(1, async_save=True), into(tmp_path), prepare=forbid_new_processes).succeeded()
    assert list(checkpoint_folders(tmp_path)) == [1]
