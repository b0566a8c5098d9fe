"""Shares batches of rows among processes, and gives back the results in the rows' order."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from mcore_qwen35.errors import RunError, UserError

_BATCH_SIZE = 2**18  # in bytes or characters
_ROW_OVERHEAD = 100  # added to each row's size, so that tiny rows make no huge batch
_Item = TypeVar("_Item")
_Work = Callable[[list[Any]], _Item]
_inherited: list[_Work[Any]] = []  # in a worker


def batches(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Groups the items in order. A batch ends once its sizes add up to `_BATCH_SIZE`."""
    batch: list[_Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item) + _ROW_OVERHEAD
        if size >= _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def map_batches(work: _Work[_Item], rows: Iterable[Any], workers: int) -> Iterator[_Item]:
    """Yields what `work` returns for each batch of the rows, in order.

    The batches are the same for any number of workers, and only a few for each worker are held at a time.
    Workers are forked, and so share the tokenizer and the imports, which take seconds to load.
    """
    pickled = batches(map(_pickled, rows), len)
    first = list(islice(pickled, workers))  # No more processes start than there are batches.
    if len(first) < 2:
        yield from (_run(batch, work) for batch in chain(first, pickled))
        return
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads don't survive a fork.
    pending = deque[Future[_Item]]()
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(first), context, initializer=_start_worker, initargs=(work,)) as pool:
        try:
            for batch in chain(first, pickled):
                pending.append(pool.submit(_run, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (result.result() for result in pending)
        except BrokenProcessPool:
            raise RunError("A process that tokenises was killed, perhaps for memory. Try fewer --workers.") from None


def _pickled(row: Any) -> bytes:
    try:
        return pickle.dumps(row)
    except RecursionError:
        raise UserError(f"{row.where}: the row is nested too deeply.") from None


def _run(batch: list[bytes], work: _Work[Any] | None = None) -> Any:
    work = work or _inherited[0]
    return work([pickle.loads(row) for row in batch])


def _start_worker(work: _Work[Any]) -> None:
    def exit_with_parent() -> None:
        """An orphan would keep the cache's lock for ever."""
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
        os._exit(1)

    _inherited.append(work)
    gc.freeze()  # A collection would walk through, and so copy, all that was imported.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
