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
from mcore_qwen35.trainer.runtime.failures.record import NOW, Failure, announce

INTERRUPTED = 130
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# The allocators of torch, CUDA, cuBLAS, NCCL and C++ have no exception in common.
_NO_HOST_MEMORY = re.compile("can't allocate memory|Cannot allocate memory|std::bad_alloc")
_NO_GPU_MEMORY = re.compile("out of memory|STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC(ATION)?_FAILED")
_ASKED_FOR = re.compile(r"to allocate ([0-9.]+) (bytes|[KMGT]iB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def in_units(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def report_failure(error: BaseException) -> int:
    """Prints `error`, or the failure of another rank that brought it about, and returns the exit status."""
    rank, host = (error.culprit if isinstance(error, RunError) else None) or (global_rank(), socket.gethostname())
    kind, message, status = _describe(error, f"Rank {rank} on {host}")
    failure = Failure(kind, rank, host, NOW.iteration, without_credentials(message), status)
    if NOW.share:
        NOW.share(failure, error)
    return announce(failure)


def _describe(error: BaseException, who: str) -> tuple[str, str, int]:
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
        return "out_of_memory", f"{who} {_out_of_memory(error, on_gpu=not on_host)}", 1
    return "crash", f"{who} failed:\n" + "".join(traceback.format_exception(error)).rstrip(), 1


def _out_of_memory(error: BaseException, on_gpu: bool) -> str:
    held = sys.modules["torch"].cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss
    when = f" at iteration {NOW.iteration}" if NOW.iteration else ""
    asked = (
        f" and asked for {in_units(float(found[1]) * _UNITS[found[2]])}"
        if (found := _ASKED_FOR.search(str(error)))
        else ""
    )
    advice = NOW.explain_memory(on_gpu, held) if NOW.explain_memory else "Run it where more memory is free."
    return f"ran out of {'GPU' if on_gpu else 'host'} memory{when}: it held {in_units(held)}{asked}. {advice}"


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))
