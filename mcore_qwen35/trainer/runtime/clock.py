"""Times work on a device without making the host wait for it."""

import time
from collections.abc import Sequence
from typing import Any

import torch


class Clock:
    """Its marks are CUDA events on a GPU, and readings of the host's clock on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self.mark()

    def mark(self) -> Any:
        """Returns the moment at which the device will have done all that it was given so far."""
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, marks: Sequence[Any]) -> list[float]:
        """Returns the seconds from when the clock was made."""
        if not self._on_gpu:
            return [mark - self._start for mark in marks]
        torch.cuda.synchronize()
        return [self._start.elapsed_time(mark) / 1e3 for mark in marks]

    def between(self, start: Any, end: Any) -> float:
        """Returns seconds. It doesn't wait, so the host must already have waited for something later than `end`."""
        return start.elapsed_time(end) / 1e3 if self._on_gpu else end - start
