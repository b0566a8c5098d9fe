"""Peak resident memory of a block of code, on Linux."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def resting_bytes() -> int:
    """Resident, once the allocator has handed back what is free. The peak is counted anew from here."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak_bytes() -> int:
    return _status("VmHWM")


def peak_growth(work: Callable[[], object]) -> int:
    """How far `work` raises this process's resident bytes above what they are now."""
    before = resting_bytes()
    work()
    return peak_bytes() - before
