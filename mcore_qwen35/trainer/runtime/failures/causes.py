"""Turns an exception into one message."""

import errno
import os
import re
import select
import signal
import socket
import sys
import traceback

import psutil

from mcore_qwen35.console import global_rank
from mcore_qwen35.errors import RunError, without_credentials
from mcore_qwen35.trainer.runtime.failures.record import Failure, FailureContext, announce

INTERRUPTED = 130
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# The allocators of torch, CUDA, cuBLAS, NCCL and C++ have no exception in common.
_NO_HOST_MEMORY = re.compile("can't allocate memory|Cannot allocate memory|std::bad_alloc")
_NO_GPU_MEMORY = re.compile("out of memory|STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC(ATION)?_FAILED")
_ASKED_FOR = re.compile(r"to allocate ([0-9.]+) (bytes|[KMGT]iB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def in_units(size: float) -> str:
    """Returns a number of bytes as GiB, or as MiB if it is less than one."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def report_failure(error: BaseException, context: FailureContext | None = None) -> int:
    """Prints `error`, or the failure of another rank that brought it about, and returns the exit status.

    Args:
        context: The command's. Without one, the failure is only printed.
    """
    context = context or FailureContext()
    if isinstance(error, RunError) and error.culprit:
        rank, host = error.culprit
    else:
        rank = global_rank()
        host = socket.gethostname()
    kind, message, status = _describe(error, f"Rank {rank} on {host}", context)
    failure = Failure(kind, rank, host, context.iteration, without_credentials(message), status)
    if context.share:
        context.share(failure, error)
    return announce(failure, context.folder)


def _describe(error: BaseException, who: str, context: FailureContext) -> tuple[str, str, int]:
    """Returns the kind of failure, its message and the exit status."""
    if isinstance(error, RunError):
        return error.kind, str(error), error.exit_status
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return "disk", f"Can't write {error.filename or 'to the disk'}: {error.strerror}.", 1
    if isinstance(error, KeyboardInterrupt):
        return "", "Interrupted.", INTERRUPTED
    if isinstance(error, BrokenPipeError) and _output_is_closed():
        # As behind `| head`. Python would fail once more as it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return "", "", 128 + signal.SIGPIPE
    on_host = isinstance(error, MemoryError) or bool(_NO_HOST_MEMORY.search(str(error)))
    if on_host or (isinstance(error, RuntimeError) and _NO_GPU_MEMORY.search(str(error))):
        return "out_of_memory", f"{who} {_out_of_memory(error, context, on_gpu=not on_host)}", 1
    trace = "".join(traceback.format_exception(error)).rstrip()
    return "crash", f"{who} failed:\n{trace}", 1


def _out_of_memory(error: BaseException, context: FailureContext, on_gpu: bool) -> str:
    place = "GPU" if on_gpu else "host"
    held = sys.modules["torch"].cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss
    when = f" at iteration {context.iteration}" if context.iteration else ""
    asked = ""
    request = _ASKED_FOR.search(str(error))
    if request:
        amount, unit = request.groups()
        asked = f" and asked for {in_units(float(amount) * _UNITS[unit])}"
    advice = context.explain_memory(on_gpu, held) if context.explain_memory else "Run it where more memory is free."
    return f"ran out of {place} memory{when}: it held {in_units(held)}{asked}. {advice}"


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))
