"""Ranks that are forked from a process which has imported a host, so that each starts in milliseconds."""

import functools
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from harness import ranks


def _start(prepare):
    prepare()
    gc.freeze()  # It leaves what is loaded out of later collections, and so shared between the ranks.
    ranks.CONTEXT = multiprocessing.get_context("fork")


@functools.cache
def _parent(prepare):
    return ProcessPoolExecutor(1, ranks.CONTEXT, initializer=_start, initargs=(prepare,))


def on_ranks_after(prepare, count, function, *arguments):
    """What `function(*arguments)` returns on each rank. `prepare` runs once, for all calls that name it."""
    return _parent(prepare).submit(ranks.on_ranks, count, function, *arguments, timeout=300).result()
