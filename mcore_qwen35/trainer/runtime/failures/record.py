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

# In `output.dir`.
FAILURE = "failure.json"
STACKS = "failure-stacks.txt"
EARLIER = "failures"


class Failure(NamedTuple):
    kind: str  # empty for an interruption, which is not recorded
    rank: int
    host: str
    iteration: int | None
    message: str
    exit_status: int = 1


@dataclass
class FailureContext:
    """What the report of a failure needs to know. `cli/main.py` makes one, and the command keeps it up to date."""

    folder: Path | None = None  # `output.dir`, set only once it is known to be this run's
    iteration: int | None = None  # the one that is running
    has_stepped: bool = False  # in this launch
    # Given whether it is the GPU's memory and the bytes in use, it says what holds them and what to change.
    explain_memory: Callable[[bool, int], str] | None = None
    # It has all ranks agree on a failure and exit. Its arguments are this rank's failure and exception.
    share: Callable[[Failure, BaseException], None] | None = None


def archive_last_failure(folder: Path) -> None:
    """Moves the last start's failure aside. Only the holder of the folder's lock calls it."""
    for path in (folder / FAILURE, folder / STACKS):
        if not path.exists():
            continue
        (folder / EARLIER).mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(path.stat().st_mtime_ns, 10**9)
        date_and_time = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
        milliseconds = nanoseconds // 10**6
        path.rename(folder / EARLIER / f"{date_and_time}.{milliseconds:03}Z-{path.name}")


def recorded(folder: Path | None) -> Failure | None:
    """Returns the failure that some rank has already written to the run's folder."""
    if folder is None:
        return None
    try:
        return Failure(**json.loads((folder / FAILURE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def announce(failure: Failure, folder: Path | None) -> int:
    """Shows and records it, unless another rank of this node was first. Returns the first one's exit status."""
    scratch = node_scratch()
    if scratch is None or not scratch.is_dir():
        _show(failure)
        _record(failure, folder)
        return failure.exit_status
    # The others wait for the lock, since a rank that exits first has the launcher end the one that is printing.
    with (scratch / FIRST_FAILURE).open("a+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        first_status = marker.read()
        if first_status:
            _record(failure, folder)  # The first rank may not have known the folder.
            return int(first_status)
        _show(failure)
        _record(failure, folder)
        marker.write(str(failure.exit_status))
        marker.flush()
    return failure.exit_status


def _show(failure: Failure) -> None:
    if failure.message:
        prefix = "error: " if failure.kind else ""
        sys.stderr.write(f"{prefix}{printable(failure.message)}\n")
        sys.stderr.flush()


def _record(failure: Failure, folder: Path | None) -> None:
    if folder is None:
        return
    with contextlib.suppress(OSError):  # A full disk may be the failure.
        if failure.kind and not (folder / FAILURE).exists():
            write_whole(folder / FAILURE, json.dumps(failure._asdict(), indent=2) + "\n")
    replace_running(folder)
