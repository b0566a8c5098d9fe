"""A failure, as it is shown once on each node and kept in `failure.json`."""

import contextlib
import fcntl
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mcore_qwen35.console import printable
from mcore_qwen35.trainer.runtime.launch import FIRST_FAILURE, node_scratch
from mcore_qwen35.trainer.runtime.status import replace_running
from mcore_qwen35.weights.files import write_whole

FAILURE, STACKS, EARLIER = "failure.json", "failure-stacks.txt", "failures"


class Failure(NamedTuple):
    kind: str  # empty for an interruption, which is not recorded
    rank: int
    host: str
    iteration: int | None
    message: str
    exit_status: int = 1


@dataclass
class Circumstances:
    """What a command has told us of itself so far."""

    folder: Path | None = None  # set only once the folder is known to be this run's
    iteration: int | None = None
    has_stepped: bool = False  # in this launch
    # Given whether it is the GPU's memory and the bytes in use, it says what holds them and what to change.
    explain_memory: Callable[[bool, int], str] | None = None
    # It has all ranks agree on a failure and exit. Its arguments are this rank's failure and exception.
    share: Callable[[Failure, BaseException], None] | None = None


NOW = Circumstances()


def begin_recording(folder: Path) -> None:
    """Moves the last start's failure aside. Only the holder of the folder's lock calls it."""
    found = [path for path in (folder / FAILURE, folder / STACKS) if path.exists()]
    for path in found:
        (folder / EARLIER).mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(path.stat().st_mtime_ns, 10**9)
        stamp = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds // 10**6:03}Z"
        path.rename(folder / EARLIER / f"{stamp}-{path.name}")
    NOW.folder = folder


def recorded() -> Failure | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Failure(**json.loads((NOW.folder / FAILURE).read_bytes())) if NOW.folder else None
    return None


def announce(failure: Failure) -> int:
    """Shows and records it, unless another rank of this node was first. Returns the first one's exit status."""
    scratch = node_scratch()
    if scratch is None or not scratch.is_dir():
        return _announce(failure)
    # The others wait for the lock, since a rank that exits first has the launcher end the one that is printing.
    with (scratch / FIRST_FAILURE).open("a+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        if first := marker.read():
            _record(failure)  # The first may not have known the folder.
            return int(first)
        marker.write(str(_announce(failure)))
        marker.flush()
    return failure.exit_status


def _announce(failure: Failure) -> int:
    if failure.message:
        sys.stderr.write("error: " * bool(failure.kind) + printable(failure.message) + "\n")
        sys.stderr.flush()
    _record(failure)
    return failure.exit_status


def _record(failure: Failure) -> None:
    with contextlib.suppress(OSError):  # A full disk may be the failure.
        if failure.kind and NOW.folder and not (NOW.folder / FAILURE).exists():
            write_whole(NOW.folder / FAILURE, json.dumps(failure._asdict(), indent=2) + "\n")
    if NOW.folder:
        replace_running(NOW.folder)
