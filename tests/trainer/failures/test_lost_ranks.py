"""A rank that is frozen, stuck or killed is named, and no healthy one is."""

import contextlib
import json
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from harness.commands import command, has_trained, into, read_failure, started_command, wait_until
from harness.scenarios import merged, parallel
from mcore_qwen35.errors import RunError
from mcore_qwen35.trainer.runtime import launch
from mcore_qwen35.trainer.runtime.failures import stacks, watch

HOST = socket.gethostname()
ENDLESS = merged(
    parallel("Ett|tt|m|L"), {"train": {"train_iters": 100_000}, "cluster": {"heartbeat_timeout_seconds": 1}}
)


def assert_blamed(result, folder, rank, kind, words, live):
    result.assert_refused(words, status=1)
    assert f"error: Rank {rank} on {HOST} " in result.err
    failure = read_failure(folder)
    assert (failure["kind"], failure["rank"], failure["host"]) == (kind, rank, HOST)
    assert failure["iteration"] > 0 and failure["message"] in result.err
    reports = re.split(r"=== Rank (\d+) on", (folder / "failure-stacks.txt").read_text())
    assert list(map(int, reports[1::2])) == live
    assert all("gloo:" in report and "loop.py" in report for report in reports[2::2])
    assert (folder / "status").read_text() == "failed\n"


def freeze(pid):
    """Stops a rank while it doesn't hold the lock of the tests' FileStore. A job of several nodes has no such lock."""
    process = psutil.Process(pid)
    while True:
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        if not any(".watch-" in file.path for file in process.open_files()):
            return
        process.resume()
        time.sleep(0.01)


@pytest.mark.parametrize("rank", [0, 1, pytest.param(2, marks=pytest.mark.versions)], ids=["first", "middle", "MTP"])
def test_a_frozen_rank_is_named(base, tmp_path, rank):
    with started_command("train", base(), ENDLESS, into(tmp_path)) as (processes, result):
        wait_until(has_trained(tmp_path))
        freeze(processes[rank].pid)
        assert_blamed(result(), tmp_path, rank, "rank_frozen", "is frozen", sorted({0, 1, 2, 3} - {rank}))


def on_a_node_of_its_own(rank):
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"] == str(rank)))


def test_a_node_that_is_lost_is_named(base, tmp_path):
    options = {"prepare": partial(on_a_node_of_its_own, 3)}
    patient = {"cluster": {"heartbeat_timeout_seconds": 3}}
    with started_command("train", base(), ENDLESS, patient, into(tmp_path), **options) as (processes, result):
        wait_until(has_trained(tmp_path))
        freeze(processes[3].pid)
        assert_blamed(result(), tmp_path, 3, "node_lost", "with all of its node", [0, 1, 2])


def in_the_second_step(rank, action):
    from mcore_qwen35.trainer.step.trainer import Trainer

    step = Trainer.step

    def act_and_step(trainer, *arguments, **named):
        if trainer.iteration == 1 and os.environ["RANK"] == str(rank):
            action()
        return step(trainer, *arguments, **named)

    Trainer.step = act_and_step


def test_a_rank_that_lives_and_never_joins_the_others_is_named(base, tmp_path):
    impatient = {"cluster": {"distributed_timeout_minutes": 0.25}}
    stuck = partial(in_the_second_step, 2, partial(time.sleep, 600))
    result = command("train", base(), ENDLESS, impatient, into(tmp_path), prepare=stuck)
    assert_blamed(result, tmp_path, 2, "hang", "is stuck outside any collective", [0, 1, 2, 3])


def hold_pythons_lock():
    import ctypes

    ctypes.PyDLL(None).sleep(3)


def test_a_rank_that_is_only_busy_for_longer_than_the_heartbeat_ends_nothing(base, tmp_path):
    busy = partial(in_the_second_step, 1, hold_pythons_lock)
    command("train", base(), ENDLESS, {"train": {"train_iters": 2}}, into(tmp_path), prepare=busy).succeeded()
    assert not (tmp_path / "failure.json").exists()


def finish_slowly():
    from mcore_qwen35.trainer.monitoring.metrics import MetricsLog

    on_a_node_of_its_own(0)
    if os.environ["RANK"] == "0":
        MetricsLog.close = lambda log: time.sleep(9)


def test_a_node_that_has_finished_is_not_taken_for_lost_while_another_closes_its_logs(base, tmp_path):
    options = {"cluster": {"heartbeat_timeout_seconds": 2}, "train": {"train_iters": 1}}
    command("train", base(), parallel(pp=2), options, into(tmp_path), prepare=finish_slowly).succeeded()


def load_for_ever(folder):
    from mcore_qwen35.trainer import startup

    startup.load_optimizer = lambda *_: (folder / os.environ["RANK"]).touch() or time.sleep(600)


@pytest.mark.parametrize("is_one_killed", [True, False])
def test_the_launchers_sigterm_ends_a_rank_that_is_loading_once_it_has_named_a_dead_one(base, tmp_path, is_one_killed):
    documents, prepare = (base(), parallel(pp=2), into(tmp_path)), partial(load_for_ever, tmp_path)
    with started_command("train", *documents, prepare=prepare) as (processes, result):
        wait_until(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
        if is_one_killed:
            processes[1].kill()
            processes[1].join()
        processes[0].terminate()
        processes[0].join(30)
        assert processes[0].exitcode == (1 if is_one_killed else 128 + signal.SIGTERM)
        assert not is_one_killed or f"error: Rank 1 on {HOST} has died" in result().err


def load_for_ever_with_a_slow_watch_on_rank_0(folder):
    load_for_ever(folder)
    if os.environ["RANK"] == "0":
        watch._TICK_SECONDS = 4


def test_no_rank_is_blamed_when_a_job_is_cancelled_while_it_loads(base, tmp_path):
    prepare = partial(load_for_ever_with_a_slow_watch_on_rank_0, tmp_path)
    with started_command("train", base(), parallel(pp=2), into(tmp_path), prepare=prepare) as (processes, _):
        wait_until(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(30)
            assert process.exitcode == 128 + signal.SIGTERM
    assert not (tmp_path / "failure.json").exists()


CONNECTS_AND_SLEEPS = """
import socket, sys, time
connections = [socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(100)]
print(flush=True)
time.sleep(600)
"""


def test_a_killed_rank_is_dead_as_soon_as_a_connection_to_it_closes():
    """With many sockets to close, the process is not yet a zombie by then."""
    for _ in range(10):
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server.settimeout(60)
            words = [sys.executable, "-S", "-c", CONNECTS_AND_SLEEPS, str(server.getsockname()[1])]
            rank = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
            stack.callback(rank.kill)
            connections = [stack.enter_context(server.accept()[0]) for _ in range(100)]
            rank.stdout.readline()
            process = psutil.Process(rank.pid)
            assert watch.state_of(process) is None
            rank.kill()
            with selectors.DefaultSelector() as selector:
                for connection in connections:
                    selector.register(connection, selectors.EVENT_READ)
                selector.select()
                state = watch.state_of(process)
            assert state and state[0] == "rank_died"


def test_each_ranks_signal_is_named_though_the_launcher_learns_it_after_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv(launch.RENDEZVOUS_VARIABLE, f"file://{tmp_path}/store")
    ranks = [subprocess.Popen(["sleep", "60"]) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(launch.signal_that_ended, 1, is_dead=True)
        time.sleep(0.2)
        for rank in ranks:
            rank.terminate()
            rank.wait()
        with pytest.raises(RunError, match="Rank 0 on .* was ended by SIGTERM"):
            launch._wait(ranks, tmp_path)
        assert asked.result() == "was ended by SIGTERM"
    assert launch.signal_that_ended(0, is_dead=False) == "was ended by SIGTERM"


def test_a_batch_of_transfers_that_has_ended_is_not_waited_for(monkeypatch):
    """The entries are as NCCL's recorder leaves them (pytorch issue 137969)."""
    states = [("pp", "send", False), ("pp", "coalesced", True), ("tp", "all_reduce", False), ("dp", "gather", True)]
    entries = [
        {"process_group": [group, ""], "profiling_name": name, "retired": retired, "time_created_ns": at}
        for at, (group, name, retired) in enumerate(states)
    ]
    recorder = torch._C._distributed_c10d
    monkeypatch.setattr(recorder, "_dump_nccl_trace_json", lambda: json.dumps({"entries": entries}), raising=False)
    assert [entry["profiling_name"] for entry in stacks.collectives() if not entry["retired"]] == ["all_reduce"]


def test_a_bug_on_one_rank_is_shown_once_and_the_next_start_moves_its_record_aside(base, tmp_path):
    run = merged(base(), parallel("Etttt|mL"), into(tmp_path))
    result = command("train", run, prepare=partial(in_the_second_step, 1, partial(int, "a bug")))
    assert result.err.count("Traceback") == 1 and f"error: Rank 1 on {HOST} failed" in result.err
    assert [read_failure(tmp_path)[name] for name in ("kind", "rank", "iteration")] == ["crash", 1, 2]
    record = (tmp_path / "failure.json").read_text()
    command("train", run).succeeded()
    assert not (tmp_path / "failure.json").exists()
    assert [path.read_text() for path in (tmp_path / "failures").iterdir()] == [record]


def with_little_memory():
    import resource

    room = psutil.Process().memory_info().vms + 3 * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (room, room))


def test_running_out_of_memory_is_one_message(base, tmp_path):
    huge = {"data": {"seq_length": 2**24, "valid": None}, "train": {"global_batch_size": 1}}
    result = command("train", base(), huge, into(tmp_path), prepare=with_little_memory)
    result.assert_refused(f"Rank 0 on {HOST} ran out of host memory", "weights", "data.seq_length (16777216)", status=1)
    assert read_failure(tmp_path)["kind"] == "out_of_memory"


def run_out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of ...")


@pytest.mark.gpu
def test_running_out_of_gpu_memory_says_what_held_it(base, tmp_path):
    prepare, short = partial(in_the_second_step, 1, run_out_of_gpu_memory), {"train": {"global_batch_size": 2}}
    result = command("train", base(), parallel("Etttt|mL"), short, into(tmp_path), prepare=prepare)
    result.assert_refused("Rank 1 on", "GPU memory at iteration 2", "asked for 512.0 MiB", "optimizer", status=1)
    sizes = dict(re.findall(r"(weights|optimizer) ([0-9.]+) MiB", result.err))
    assert float(sizes["optimizer"]) == pytest.approx(2 * float(sizes["weights"]), abs=0.11) != 0
