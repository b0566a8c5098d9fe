"""Counts this process's reads and writes of weights, which is how a slow save or load is told from a stuck one."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# A writer flushes after this much. One flush of the whole page cache could take an hour, and shows no progress.
FLUSH_BYTES = 2**27

_count = 0
_listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)


def note_progress() -> None:
    """Call it after each read, write, flush or deletion of a bounded size."""
    global _count
    _count += 1
    listener = _listener.get()
    if listener:
        listener()


def progress_count() -> int:
    """Returns a number that rises while this process makes progress. Its value means nothing else."""
    return _count


@contextlib.contextmanager
def on_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` whenever this thread makes progress."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
