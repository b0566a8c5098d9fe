"""Peak resident memory of a block of code, on Linux."""

import re
from collections.abc import Callable
from pathlib import Path


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_growth(work: Callable[[], object]) -> int:
    """How far `work` raises this process's resident bytes above what they are now."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
