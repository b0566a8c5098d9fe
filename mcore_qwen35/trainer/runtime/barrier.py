"""A barrier for saving, loading and exporting, whose timeout counts from the last progress of any rank.

A collective's timeout counts from when a rank enters it, so a rank with little to write would give up on one that is
still writing. This barrier goes through the job's store. It leaves no collective pending for a watchdog to see, and a
thread can use it beside training's collectives.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from mcore_qwen35.errors import RunError
from mcore_qwen35.trainer.runtime.failures.causes import report_failure
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.store import Impatient
from mcore_qwen35.weights.progress import progress_count

_TICK_SECONDS = 0.5
_FIRST_PAUSE_SECONDS = 0.002


class ProgressBarrier:
    """Making one is a collective of `group`, which holds all ranks. It goes on working once the group is destroyed.

    It ends the process when the job stalls, so it is for commands, and not for the library.
    """

    def __init__(self, group: dist.ProcessGroup, timeout_minutes: float, context: FailureContext) -> None:
        self.rank = group.rank()
        self.ranks = group.size()
        self._timeout_minutes = timeout_minutes
        self._context = context
        self._number = 0  # of the block that this rank is in
        gathered: list[Any] = [None] * self.ranks
        dist.all_gather_object(gathered, (socket.gethostname(), secrets.token_hex(8)), group)
        self._hosts = [host for host, _ in gathered]
        # The store outlives a restart by torchrun, so each barrier has keys of its own.
        _, token = gathered[0]
        # torch has no public name for this store. Sharing its connection costs the first node no more sockets.
        store = dist.PrefixStore(f"mcore_qwen35/barrier-{token}", dist.distributed_c10d._get_default_store())
        self._store = Impatient(store, 60 * timeout_minutes)

    @contextlib.contextmanager
    def after(self, activity: str) -> Iterator[None]:
        """All ranks enter the block, and each leaves it once all have ended it. One that raises leaves at once.

        Args:
            activity: Begins the message if no rank makes progress for the timeout, as in "Loading the weights".
        """
        self._number += 1
        has_left = threading.Event()
        monitor = threading.Thread(target=self._monitor, args=(activity, has_left), name="progress", daemon=True)
        monitor.start()
        try:
            try:
                yield
            except BaseException:
                with contextlib.suppress(dist.DistError):  # A lost store must not hide the block's own error.
                    self._arrive()
                raise
            self._arrive()
            self._wait_for_the_others()
        finally:
            has_left.set()

    def post(self, name: str, text: str) -> None:
        """Leaves a text that all ranks can read after the block. The first of a name stays."""
        self._store.compare_set(f"posted/{name}", "", text)

    def posted(self, name: str) -> str | None:
        if not self._store.check([f"posted/{name}"]):
            return None
        return str(self._store.get(f"posted/{name}").decode())

    def _arrive(self) -> None:
        self._store.add(f"blocks-ended/{self.rank}", 1)
        if self._store.add(f"arrived/{self._number}", 1) == self.ranks:
            self._store.set(f"open/{self._number}", "1")

    def _wait_for_the_others(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._store.check([f"open/{self._number}"]):
            time.sleep(pause)
            pause = min(1.2 * pause, _TICK_SECONDS)

    def _monitor(self, activity: str, has_left: threading.Event) -> None:
        """It has a thread of its own, since a file system that hangs may block every rank inside a read or a write."""
        own_count = progress_count()
        job_count = None
        idle_seconds = 0.0  # counted in ticks, so that a job which was suspended whole goes on
        with contextlib.suppress(dist.DistError):  # The main thread reports a lost store.
            while not has_left.wait(_TICK_SECONDS):
                latest_own_count = progress_count()
                has_progressed = latest_own_count != own_count
                latest_job_count = self._store.add("progress", 1 if has_progressed else 0)
                idle_seconds = idle_seconds + _TICK_SECONDS if latest_job_count == job_count else 0.0
                own_count = latest_own_count
                job_count = latest_job_count
                if idle_seconds >= 60 * self._timeout_minutes:
                    self._end_the_job(activity)

    def _end_the_job(self, activity: str) -> None:
        late = [rank for rank in range(self.ranks) if self._store.add(f"blocks-ended/{rank}", 0) < self._number]
        if not late:
            return
        rank = late[0]
        host = self._hosts[rank]
        others = f", nor have {len(late) - 1} more of the {self.ranks} ranks" if len(late) > 1 else ""
        error = RunError(
            f"{activity} has made no progress for {self._timeout_minutes:g} minutes "
            f"(cluster.distributed_timeout_minutes). Rank {rank} on {host} has not finished{others}. "
            "Check the file system there. The same command resumes from the last checkpoint."
        )
        os._exit(report_failure(error.as_kind("stalled", (rank, host)), self._context))
