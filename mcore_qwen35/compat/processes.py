"""What the standard library lacks for child processes."""

import contextlib
import ctypes
import signal

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies. A launcher that is killed outright can't end its ranks."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
