"""Keeps Python's garbage collection out of a step, where each rank's would stall all the others in turn."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collections_paused() -> Iterator[None]:
    """Put it around a step. All ranks then collect at its end, which is quick once the model's objects are frozen."""
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.enable()
