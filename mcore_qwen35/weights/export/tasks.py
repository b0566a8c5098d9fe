"""Cuts the writing of an export into tasks, and runs them on several processes.

Any process may run a task, in any order, and more than once. The workers are forked, as a DataLoader's are, so they
share the checkpoint's index and the imports, and start at once.
"""

import contextlib
import gc
import hashlib
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from mcore_qwen35.compat.processes import die_with_parent
from mcore_qwen35.errors import RunError
from mcore_qwen35.weights.files import link_or_copy, sync
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import finite
from mcore_qwen35.weights.hf.quantised import Weight
from mcore_qwen35.weights.hf.table import Entry
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, write_box
from mcore_qwen35.weights.progress import FLUSH_BYTES

Targets = Mapping[str, StoredTensor]  # where each tensor of the export goes, by its Hugging Face name
_MAX_DEFAULT_WORKERS = 16
_inherited: tuple[Sequence["Task"], Callable[["Task"], None]]  # in a worker: all tasks, and what runs one


class Part(Protocol):
    """The smallest unit of an export's writing."""

    @property
    def label(self) -> str:
        """Returns a text that no other part of the export has."""

    @property
    def num_bytes(self) -> int: ...

    def write(self, targets: Targets) -> set[Path]:
        """Returns the files that it wrote to."""


@dataclass(frozen=True)
class TrainedBlock:
    """A block of one of the model's tensors, whose rows may go to several Hugging Face tensors."""

    entry: Entry
    box: Box
    source: Source
    dtype: torch.dtype

    @property
    def label(self) -> str:
        return f"{self.entry.key} {self.box}"

    @property
    def num_bytes(self) -> int:
        return self.box.size * self.dtype.itemsize

    def write(self, targets: Targets) -> set[Path]:
        values = torch.empty(self.box.shape, dtype=self.dtype)
        self.source.read_into(self.entry.key, self.box, values)
        paths = set()
        for rows, name, target_box in self.entry.links(self.box):
            write_box(targets[name], target_box, finite(values[rows.inside(self.box)], name, "the model"))
            paths.add(targets[name].path)
        return paths


@dataclass(frozen=True)
class CarriedBlock:
    """A block of a tensor that the export takes from the run's first source, in `folder`."""

    name: str
    box: Box
    weight: Weight
    folder: Path | None
    num_bytes: int

    @property
    def label(self) -> str:
        return f"{self.name} {self.box}"

    def write(self, targets: Targets) -> set[Path]:
        write_box(targets[self.name], self.box, finite(self.weight.read(self.box), self.name, self.folder))
        return {targets[self.name].path}


@dataclass(frozen=True)
class LinkedFile:
    """A file of the run's first source that goes into the export whole. `name` is any of its tensors."""

    path: Path
    name: str
    num_bytes: int

    @property
    def label(self) -> str:
        return f"the file of {self.name}"

    def write(self, targets: Targets) -> set[Path]:
        target = targets[self.name].path
        target.unlink(missing_ok=True)  # An interrupted export may have left a link to the source there.
        link_or_copy(self.path, target)
        return {target}


@dataclass(frozen=True)
class Task:
    """Parts that are written, flushed and entered in the journal together."""

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        """Follows from what the task writes, so that a resumed export may divide its work in another way."""
        labels = "\n".join(part.label for part in self.parts)
        return hashlib.sha256(labels.encode()).hexdigest()

    @property
    def num_bytes(self) -> int:
        return sum(part.num_bytes for part in self.parts)

    def run(self, targets: Targets) -> set[Path]:
        """Returns the files that it wrote to, once they are on the disk."""
        paths: set[Path] = set()
        for part in self.parts:
            paths |= part.write(targets)
        for path in paths:
            sync(path)
        return paths


def trained_blocks(
    entries: Iterable[Entry], source: Source, dtype_of: Callable[[str], torch.dtype]
) -> Iterator[TrainedBlock]:
    for entry in entries:
        for box in Box.whole(entry.shape).blocks():
            yield TrainedBlock(entry, box, source, dtype_of(entry.key))


def split_into_tasks(parts: Iterable[Part]) -> list[Task]:
    tasks = []
    pending: list[Part] = []
    pending_bytes = 0
    for part in parts:
        pending.append(part)
        pending_bytes += part.num_bytes
        if pending_bytes >= FLUSH_BYTES:
            tasks.append(Task(tuple(pending)))
            pending = []
            pending_bytes = 0
    if pending:
        tasks.append(Task(tuple(pending)))
    return tasks


def write_entries(
    entries: Iterable[Entry], source: Source, dtype_of: Callable[[str], torch.dtype], targets: Targets
) -> None:
    """Copies the entries' tensors from `source` to their targets, in this process."""
    for task in split_into_tasks(trained_blocks(entries, source, dtype_of)):
        task.run(targets)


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
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(tasks, run, os.getpid()))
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
