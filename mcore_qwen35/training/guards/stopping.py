"""Whether to save and stop early: on a signal to any one rank, or when the time is up."""

import os
import signal
import time
from typing import Any

import psutil

from mcore_qwen35.runtime.launch import STOP_SIGNALS

RESUMABLE = os.EX_TEMPFAIL


class StopRequests:
    """SIGUSR1 is heard from the start. The others end a rank that is still loading, as its launcher means them to."""

    def __init__(self, minutes: float | None) -> None:
        self._deadline = psutil.Process().create_time() + minutes * 60 if minutes else None
        self._signal = 0
        signal.signal(signal.SIGUSR1, self._receive)

    def listen(self) -> None:
        self._previous = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}

    def stop_listening(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def reason(self, group: Any) -> str | None:
        """All ranks call it, so that they stop after the same iteration."""
        import torch

        flags = torch.tensor([self._signal, self._deadline is not None and time.time() > self._deadline])
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, group)
        number, late = flags.tolist()
        return signal.Signals(number).name if number else "train.exit_duration_in_mins" if late else None
