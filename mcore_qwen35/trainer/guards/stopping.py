"""Whether to save and stop early: on a signal to any one rank, or when the time is up."""

import os
import signal
import time
from collections.abc import Iterable

import psutil

from mcore_qwen35.trainer.runtime.launch import STOP_SIGNALS

RESUMABLE = os.EX_TEMPFAIL


class StopRequests:
    """SIGUSR1 is a request to stop from the start, and SIGTERM and SIGINT only after `listen`.

    Until then they end a rank that is still loading, as its launcher means them to.
    """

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
        if number == signal.SIGINT and self._signal == signal.SIGINT:  # a second Ctrl-C
            raise KeyboardInterrupt
        self._signal = number

    def votes(self) -> list[int]:
        """Returns this rank's 0 or 1 for each reason to stop. A step sums them over ranks along with its losses."""
        is_late = self._deadline is not None and time.time() > self._deadline
        reasons = [self._signal == number for number in STOP_SIGNALS]
        reasons.append(is_late)
        return [1 if applies else 0 for applies in reasons]


def reason_to_stop(summed_votes: Iterable[float]) -> str | None:
    """All ranks have the same sums, so they stop after the same iteration."""
    reasons = [number.name for number in STOP_SIGNALS] + ["train.exit_duration_in_mins"]
    for reason, votes in zip(reasons, summed_votes, strict=False):
        if votes:
            return reason
    return None
