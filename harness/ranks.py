"""Runs a function on real gloo ranks. They are forked from one process that has done the imports."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import psutil

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["harness.preload"])


class RankError(AssertionError):
    """An exception on a rank, with its traceback as the message."""


def _as_rank(rank, count, scratch, function, arguments):
    from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE

    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: f"file://{scratch}/store"}
    function(*arguments)


def _end_children(pid):
    """Megatron's checkpoints start a process. Left behind by a rank that is ended, it would keep pytest from ending."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            child.kill()


@contextlib.contextmanager
def started_ranks(count, function, *arguments):
    """Yields the processes, and ends those that outlive the block."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            CONTEXT.Process(target=_as_rank, args=(rank, count, scratch, function, arguments)) for rank in range(count)
        ]
        try:
            for rank in ranks:
                rank.start()
            yield ranks
        finally:
            for rank in ranks:
                if rank.pid:
                    if rank.is_alive():
                        _end_children(rank.pid)
                    rank.kill()
                    rank.join()


def wait_for(ranks, timeout=180):
    """The first status that isn't 0, else 0."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = [rank.exitcode for rank in ranks]
        if any(statuses) or None not in statuses:
            return next((status for status in statuses if status), 0)
        alive = [rank.sentinel for rank, status in zip(ranks, statuses, strict=True) if status is None]
        if not multiprocessing.connection.wait(alive, deadline - time.monotonic()):
            raise TimeoutError(f"ranks still running after {timeout} s; their statuses: {statuses}")


def _report(folder, function, arguments):
    import torch.distributed as dist

    try:
        (folder / os.environ["RANK"]).write_bytes(pickle.dumps(function(*arguments)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"error-{time.monotonic_ns()}").write_text(f"rank {os.environ['RANK']}\n{traceback.format_exc()}")
        _end_children(os.getpid())
        os._exit(1)


def on_ranks(count, function, *arguments, timeout=180):
    """What `function(*arguments)` returns on each rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with started_ranks(count, _report, folder, function, arguments) as ranks:
            status = wait_for(ranks, timeout)
        if status:
            raise RankError(next((path.read_text() for path in sorted(folder.glob("error-*"))), f"status {status}"))
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def on_one_rank(function, *arguments):
    return on_ranks(1, function, *arguments)[0]
