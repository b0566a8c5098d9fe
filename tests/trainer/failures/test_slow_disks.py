"""No timeout ends a save, load or export that is making progress, and one that makes none is ended."""

import os
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import host
from harness.commands import assert_identical, command, into, read_failure, read_safetensors
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel
from harness.tiny import ATTENTION
from mcore_qwen35.weights.sources.checkpoints import checkpoint_folders

TIMEOUT_SECONDS = 5  # It also bounds how far one rank may lag behind another on a busy machine.


@pytest.fixture
def run(base, tmp_path):
    own = {
        "data": {"valid": None},
        "train": {"train_iters": 1, "global_batch_size": 1},
        "cluster": {"distributed_timeout_minutes": TIMEOUT_SECONDS / 60},
    }
    return merged(base(layers=(ATTENTION,), moe=False), parallel("Et|mL"), own, into(tmp_path))


def slow_down(owner, name):
    """Each of the first five calls is well within the timeout, and together they are past it."""
    function = getattr(owner, name)
    pauses = [TIMEOUT_SECONDS / 4] * 5

    def slowly(*arguments, **named):
        if pauses:
            time.sleep(pauses.pop())
        return function(*arguments, **named)

    setattr(owner, name, slowly)


def load_and_write_slowly():
    from mcore_qwen35.weights.hf.tensor_files import StoredTensor

    if os.environ["RANK"] == "1":
        slow_down(StoredTensor, "read")
        slow_down(torch, "save")


def resume_flush_and_export_slowly():
    from mcore_qwen35.trainer import startup
    from mcore_qwen35.weights import files
    from mcore_qwen35.weights.checkpoint.chunk_archive import ArchiveReader
    from mcore_qwen35.weights.export import tasks as export_tasks

    load_optimizer = startup.load_optimizer

    def load_optimizer_slowly(*arguments):
        slow_down(ArchiveReader, "read")
        load_optimizer(*arguments)

    if os.environ["RANK"] == "1":
        startup.load_optimizer = load_optimizer_slowly
    else:
        slow_down(files, "sync")
        slow_down(export_tasks, "write_box")


def test_ranks_wait_past_the_timeout_for_one_that_is_loading_saving_or_exporting(run, tmp_path):
    command("train", run, prepare=load_and_write_slowly).succeeded()
    later = {"train": {"train_iters": 2, "async_save": True}, "output": {"export": True}}
    command("train", run, later, prepare=resume_flush_and_export_slowly).succeeded()
    assert list(checkpoint_folders(tmp_path))[-1] == 2
    assert read_safetensors(tmp_path / "hf")


def hang_in_every_write():
    torch.save = lambda *arguments: time.sleep(600)


def test_a_save_in_which_every_rank_hangs_ends_the_job(run, tmp_path):
    result = command("train", run, prepare=hang_in_every_write, timeout=30)
    result.assert_refused("iter_0000001 has made no progress", f"Rank 0 on {socket.gethostname()}", status=1)
    assert read_failure(tmp_path)["kind"] == "stalled"
    assert not checkpoint_folders(tmp_path)


def save_weights_with_slow_flushes(source, destination):
    from mcore_qwen35.weights import files

    host.start_megatron(pp=2)
    bridge, chunks = host.loaded(source, "Et|mL", dtype=torch.float32)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS))
    slow_down(files, "sync")
    bridge.save_weights(chunks, destination)


def test_a_hosts_ranks_wait_past_their_timeout_while_save_weights_flushes(model_folder, tmp_path):
    source = model_folder(layers=(ATTENTION,), moe=False)
    on_ranks(2, save_weights_with_slow_flushes, source, tmp_path / "hf")
    assert_identical(read_safetensors(tmp_path / "hf"), read_safetensors(source))
