"""The real entry points, in new processes: our own launcher, and torchrun on one node and on two."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import types
from functools import partial

import psutil
import pytest
import yaml

from harness.commands import Result, command, into, read_metrics
from harness.scenarios import merged, parallel

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--master-addr", "127.0.0.1"]
TRAIN = ["-m", "mcore_qwen35", "train"]


@pytest.fixture
def config(base, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(merged(base(), parallel("Etttt|mL"), into(tmp_path / "out"))))
    return tmp_path / "run.yaml"


@contextlib.contextmanager
def started(*words):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def result_of(process):
    out, err = process.communicate(timeout=240)
    return Result(process.returncode, out, err)


def free_port():
    """Below the range from which Linux gives out ports, so that no other test's socket gets it before torchrun does."""
    while True:
        port = secrets.choice(range(20_000, 32_768))
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def test_ranks_import_the_launchers_package_and_not_a_clones(base, tmp_path):
    (tmp_path / "mcore_qwen35").mkdir()
    (tmp_path / "mcore_qwen35" / "__init__.py").write_text("raise SystemExit('another copy')")
    document = merged(base(), parallel("Ett|ttmL"), {"train": {"train_iters": 0}}, into(tmp_path / "run"))
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(document))
    words = [sys.executable, "-P", "-m", "mcore_qwen35", "train", "run.yaml"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_two_torchrun_nodes_train_one_job(base, one_rank, config):
    job = [*TORCHRUN, "--master-port", free_port(), "--nnodes", 2, "--nproc-per-node", 1]
    with (
        started(*job, "--node-rank", 0, *TRAIN, config, "output.export=true") as first,
        started(*job, "--node-rank", 1, *TRAIN, config, "output.export=true") as second,
    ):
        shown, silent = result_of(first).succeeded(), result_of(second).succeeded()
    assert "Exported" in shown.out
    assert "MTP, embedding copy, output projection and loss" in shown.out and not silent.out
    assert "iteration 3/3  lm_loss" in shown.out and "tokens/s" in shown.out and "\x1b" not in shown.out
    assert "Warning" not in shown.err + silent.err
    for row, expected in zip(read_metrics(config.parent / "out"), one_rank(base()).metrics, strict=True):
        assert (row["lm_loss"], row["mtp_loss"]) == pytest.approx((expected["lm_loss"], expected["mtp_loss"]), rel=1e-5)


def test_mistake_under_torchrun_is_reported_once(config):
    with started(*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 3, *TRAIN, config) as process:
        result = result_of(process)
    assert result.status and result.err.count("The world size is 3") == 1
    assert "mcore_qwen35/" not in result.err


def test_rank_that_dies_ends_the_others(config):
    with started(sys.executable, *TRAIN, config, "train.train_iters=100000") as launcher:
        while "iteration 1/" not in launcher.stdout.readline():
            assert launcher.poll() is None, launcher.stderr.read()
        ranks = psutil.Process(launcher.pid).children()
        ranks[1].send_signal(signal.SIGKILL)
        result = result_of(launcher)
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert result.status == 1 and "was ended by SIGKILL" in result.err
    result.assert_refused(f"error: Rank 1 on {socket.gethostname()} was ended", status=1)
    assert "=== Rank 0" in (config.parent / "out" / "failure-stacks.txt").read_text()


@contextlib.contextmanager
def two_nodes_at_work(config, *overrides):
    job = [*TORCHRUN, "--master-port", free_port(), "--nnodes", 2]
    words = [*TRAIN, config, "train.train_iters=100000", "parallel.pipeline_model_parallel_layout=Etttt|m|L"]
    with (
        started(*job, "--nproc-per-node", 1, "--node-rank", 0, *words, *overrides) as first,
        started(*job, "--nproc-per-node", 2, "--node-rank", 1, *words, *overrides) as second,
    ):
        while "iteration 1/" not in first.stdout.readline():
            assert first.poll() is None, first.stderr.read()
        yield first, second


def test_a_rank_that_is_killed_on_another_torchrun_node_is_named_on_both(config):
    with two_nodes_at_work(config) as (first, second):
        next(rank for rank in psutil.Process(second.pid).children() if rank.environ()["RANK"] == "1").kill()
        results = result_of(first), result_of(second)
    for result in results:
        assert result.err.count(f"error: Rank 1 on {socket.gethostname()} has died") == 1, result.err
        assert "gloo/transport" not in result.err
    assert json.loads((config.parent / "out" / "failure.json").read_text())["kind"] == "rank_died"


def test_a_first_node_that_goes_silent_with_the_store_is_named(config):
    with two_nodes_at_work(config, "cluster.heartbeat_timeout_seconds=5") as (first, second):
        silent = [agent := psutil.Process(first.pid), *agent.children()]
        try:
            for process in silent:
                process.suspend()
            result = result_of(second)
        finally:
            for process in silent:
                process.kill()
    assert result.err.count(f"error: Rank 0 on {socket.gethostname()} has stopped answering") == 1, result.err


def is_a_rank(process):
    return "RANK" in process.environ()


def test_killed_launcher_takes_its_ranks_with_it(config):
    with started(sys.executable, *TRAIN, config, "train.train_iters=100000") as launcher:
        # A child has its own environment once it has asked to die with its parent.
        while len(ranks := [child for child in psutil.Process(launcher.pid).children() if is_a_rank(child)]) < 2:
            assert launcher.poll() is None, launcher.stderr.read()
            time.sleep(0.05)
    _, alive = psutil.wait_procs(ranks, timeout=5)
    for rank in alive:
        with contextlib.suppress(psutil.NoSuchProcess):  # It may be reaped at any moment.
            assert rank.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("override", ["train.trian_iters=1", "data.train=nowhere.txt", "cluster.world_size=3"])
def test_mistakes_that_need_no_megatron_are_refused_without_torch(config, override):
    with started(sys.executable, "-X", "importtime", *TRAIN, config, override) as process:
        result = result_of(process)
    assert " torch\n" not in result.err and " megatron\n" not in result.err
    result.assert_refused()


def test_mistake_that_every_rank_finds_is_reported_once(base, tmp_path):
    command("train", base(), parallel(pp=3), {"megatron": {"fp9": 1}}, into(tmp_path)).assert_refused("megatron.fp8")


def test_tensorboard_holds_the_metrics(base, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command("train", base(), into(tmp_path, tensorboard=True)).succeeded()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("mtp_loss")] == pytest.approx(
        [row["mtp_loss"] for row in read_metrics(tmp_path)]
    )
    assert [event.step for event in events.Scalars("valid_lm_loss")] == [3]
    assert {"tokens_per_second", "busy_share/pp0", "max_expert_load"} < set(events.Tags()["scalars"])


def served_from(folder):
    def snapshot_download(repository, allow_patterns):
        assert repository == "Qwen/Tiny" and not any(
            pattern.endswith((".py", ".bin", "*")) for pattern in allow_patterns
        )
        return folder

    import huggingface_hub

    huggingface_hub.snapshot_download = snapshot_download


def test_hub_id_trains_as_its_folder_does(base, one_rank, tmp_path):

    prepare = partial(served_from, base()["model"]["path"])
    command("train", base(), {"model": {"path": "Qwen/Tiny"}}, into(tmp_path), ranks=1, prepare=prepare).succeeded()
    assert read_metrics(tmp_path)[2]["lm_loss"] == one_rank(base()).metrics[2]["lm_loss"]


def with_a_recording_wandb(folder):

    def record(entry):
        with (folder / "wandb.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def init(project, id, **_):
        record({"project": project, "id": id})
        return types.SimpleNamespace(log=record, define_metric=lambda *_, **__: None, finish=lambda: None)

    sys.modules["wandb"] = types.SimpleNamespace(init=init)


def with_a_wandb_that_refuses_the_key():
    from mcore_qwen35.bridge.bridge import Bridge

    def init(**_):
        raise ConnectionError("the API key is not valid")

    sys.modules["wandb"] = types.SimpleNamespace(init=init, Error=ConnectionError)
    Bridge.load_weights = lambda *_: sys.exit("the weights were loaded first")


def test_a_bad_wandb_key_is_found_before_the_weights_load(base, tmp_path):
    result = command("train", base(), into(tmp_path, wandb_project="mine"), prepare=with_a_wandb_that_refuses_the_key)
    result.assert_refused("output.wandb_project: the API key is not valid")


def test_epochs_set_the_length_and_wandb_follows_one_run_through_a_resume(base, tmp_path):

    for epochs in (0.2, 0.5):  # of 60 rows, 8 a step
        length = {"train": {"train_iters": None, "epochs": epochs}}
        prepare = partial(with_a_recording_wandb, tmp_path)
        command("train", base(), length, into(tmp_path, wandb_project="mine"), prepare=prepare).succeeded()
    first, *logged = map(json.loads, (tmp_path / "wandb.jsonl").read_text().splitlines())
    assert logged.pop(2) == first and first["project"] == "mine"
    given = [{name: value for name, value in row.items() if value is not None} for row in read_metrics(tmp_path)]
    assert logged == given and len(logged) == 4
