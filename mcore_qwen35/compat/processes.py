"""What the standard library lacks for child processes."""

import contextlib
import ctypes
import signal


def die_with_parent() -> None:
    """A launcher that is killed outright can't end its ranks, so on Linux the kernel does."""
    with contextlib.suppress(OSError, AttributeError):
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
