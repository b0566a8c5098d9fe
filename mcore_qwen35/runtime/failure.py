"""Reports a failure once on each node, however many ranks meet it or are brought down by it."""

import errno
import fcntl
import os
import select
import signal
import sys
import traceback

from mcore_qwen35.errors import RunError
from mcore_qwen35.runtime.launch import global_rank, launched_ranks, node_scratch

INTERRUPTED = 130
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def report_failure(error: BaseException) -> int:
    """Prints `error` unless another rank has reported first, and returns the exit status of the first failure."""
    if isinstance(error, RunError):
        text, status = f"error: {error}\n", error.exit_status
    elif isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        text, status = f"error: Can't write {error.filename or 'to the disk'}: {error.strerror}.\n", 1
    elif isinstance(error, KeyboardInterrupt):
        text, status = "Interrupted.\n", INTERRUPTED
    elif isinstance(error, BrokenPipeError) and _output_is_closed():
        # As behind `| head`. Python would fail once more as it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        text, status = "", 128 + signal.SIGPIPE
    else:
        where = f"Rank {global_rank()} failed:\n" if launched_ranks() else ""
        text, status = where + "".join(traceback.format_exception(error)), 1
    scratch = node_scratch()
    if scratch is None or not scratch.is_dir():
        sys.stderr.write(text)
        return status
    # The others wait for the lock, since a rank that exits first has the launcher end the one that is printing.
    with (scratch / "first-failure").open("a+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        if first := marker.read():
            return int(first)
        sys.stderr.write(text)
        sys.stderr.flush()
        marker.write(str(status))
        marker.flush()
    return status
