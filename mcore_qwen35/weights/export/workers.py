"""Runs an export's tasks on several processes.

They are forked, as a DataLoader's are. So they share the checkpoint's index and the imports, and start at once.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

import torch

from mcore_qwen35.compat.processes import die_with_parent
from mcore_qwen35.errors import RunError
from mcore_qwen35.weights.export.tasks import Task

_MAX_DEFAULT_WORKERS = 16
_inherited: tuple[Sequence[Task], Callable[[Task], None]]  # in a worker


def default_workers() -> int:
    """Returns two for each core, so that one computes while the other waits for the disk."""
    return min(2 * len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)


@contextlib.contextmanager
def running(tasks: Sequence[Task], run: Callable[[Task], None], workers: int) -> Iterator[Iterator[Task]]:
    """Yields an iterator over the tasks as they end. With one worker or one task, this process runs them in order."""
    workers = min(workers, len(tasks))
    if workers < 2:
        yield _run_here(tasks, run)
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (tasks, run, os.getpid()))
    try:
        # A collection in a worker would copy every page, and could free a trainer's CUDA tensors, which a fork can't.
        gc.freeze()
        futures = [pool.submit(_run_in_worker, number) for number in _spread(len(tasks), workers)]
        gc.unfreeze()
        yield (tasks[future.result()] for future in as_completed(futures))
    except BrokenProcessPool:
        raise RunError(
            "A process of the export was killed, perhaps for memory. The same command resumes the export, and "
            "`export --workers` sets how many processes it has."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _run_here(tasks: Sequence[Task], run: Callable[[Task], None]) -> Iterator[Task]:
    for task in tasks:
        run(task)
        yield task


def _spread(count: int, workers: int) -> list[int]:
    """Orders the tasks so that those which run together are far apart. Writes to one file wait for each other."""
    stretch = math.ceil(count / workers)
    return sorted(range(count), key=lambda number: number % stretch)


def _start_worker(tasks: Sequence[Task], run: Callable[[Task], None], parent: int) -> None:
    global _inherited
    _inherited = (tasks, run)
    die_with_parent()  # An orphan would keep the destination's lock.
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.


def _run_in_worker(number: int) -> int:
    tasks, run = _inherited
    run(tasks[number])
    return number
