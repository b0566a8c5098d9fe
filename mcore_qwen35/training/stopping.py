"""Whether to save and stop early: on a signal to any one rank, or when the time is up."""

import os
import signal
import time

import psutil
import torch
import torch.distributed as dist

from mcore_qwen35.runtime.launch import STOP_SIGNALS

RESUMABLE = os.EX_TEMPFAIL


class StopRequests:
    def __init__(self, minutes: float | None, group: dist.ProcessGroup) -> None:
        self._deadline = psutil.Process().create_time() + minutes * 60 if minutes else None
        self._group, self._signal = group, 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)

    def _receive(self, number: int, frame: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def reason(self) -> str | None:
        """Collective, so that all ranks stop after the same iteration."""
        flags = torch.tensor([self._signal, self._deadline is not None and time.time() > self._deadline])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        number, late = flags.tolist()
        return signal.Signals(number).name if number else "train.exit_duration_in_mins" if late else None
