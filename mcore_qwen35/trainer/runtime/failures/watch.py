"""A thread on each rank that notices when another is lost, and has all of them end with the same message.

Ranks of one node look at each other's processes. A heartbeat from each rank would not do: a healthy one can hold
the GIL for minutes, inside a compiler or a CUDA call. Nodes send heartbeats through the job's store, for which any one
of their ranks is enough.

A rank that notices something sets the store's `alarm`. Every rank then posts an `answer`, the rank that raised the
alarm calls the roll and posts the `verdict`, and all ranks exit with that.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch.distributed as dist

from mcore_qwen35.console import plain_console
from mcore_qwen35.trainer.runtime.failures import stacks
from mcore_qwen35.trainer.runtime.failures.record import STACKS, Failure, FailureContext, announce, recorded
from mcore_qwen35.trainer.runtime.failures.verdict import DIED, FROZEN, Answer, Member, Verdict, blame
from mcore_qwen35.trainer.runtime.launch import WATCHING, node_scratch, signal_that_ended
from mcore_qwen35.trainer.runtime.store import Impatient, connect
from mcore_qwen35.weights.files import lock

# Patience is counted in ticks, and not by the clock, so that a job which was suspended whole goes on.
_TICK_SECONDS = 0.5
_ROLL_CALL_SECONDS = 5.0
# Until a step has ended, all ranks of a node may sit in one long call that compiles or connects.
_MORE_PATIENCE_AT_FIRST = 10


@contextlib.contextmanager
def watching(group: dist.ProcessGroup, context: FailureContext, patience: float, timeout: float) -> Iterator[None]:
    """All ranks enter it. After an exception the watch stays, for `report_failure`.

    Args:
        group: All ranks, on the host.
        context: Tells the watch how far the run is, and gets the way to share a failure.
        patience: The seconds for which a rank may be stopped, or a node silent.
        timeout: The collectives' timeout, in seconds.
    """
    if group.size() == 1:
        yield
        return
    host = socket.gethostname()
    own = Member(host, f"{host}/{os.environ.get('GROUP_RANK')}", os.getpid(), psutil.Process().create_time())
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, (own, secrets.token_hex(8)), group)
    members = [member for member, _ in gathered]
    # The store outlives a restart by torchrun, so each launch has keys of its own.
    _, token = gathered[0]
    store = Impatient(connect(f"watch-{token}", timeout), max(patience, _ROLL_CALL_SECONDS))
    watch = _Watch(members, group.rank(), store, context, patience, timeout)
    context.share = watch.share
    scratch = node_scratch()
    if scratch and scratch.is_dir():
        (scratch / WATCHING).touch()
    watch.start()

    yield

    dist.barrier(group)  # A node that stopped its heartbeat while another is still at work would be taken for lost.
    context.share = None
    watch.is_over = True
    watch.wake.set()
    watch.join(_ROLL_CALL_SECONDS)
    if scratch:
        (scratch / WATCHING).unlink(missing_ok=True)  # No rank will report a death during the export.


def _processes_of_the_same_node(members: list[Member], rank: int) -> dict[int, psutil.Process]:
    """Returns the other ranks' processes that this one can see. Each rank may have a container of its own."""
    processes = {}
    for other, member in enumerate(members):
        if other == rank or member.node != members[rank].node:
            continue
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(member.pid)
            if abs(process.create_time() - member.started) < 2:
                processes[other] = process
    return processes


def state_of(process: psutil.Process) -> tuple[str, str] | None:
    """Returns None if a rank's process runs, and otherwise the kind of failure and its words."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.status() == psutil.STATUS_STOPPED:
            return FROZEN, "is frozen: its process is stopped"
        # Linux takes a dying process's memory first, then closes its sockets, and only then makes it a zombie.
        # So its status can still be "running" when a collective with it has already failed.
        if process.memory_info().vms > 0:
            return None
    return DIED, "has died (a kill from outside, or by the kernel when the host's memory runs out)"


class _Watch(threading.Thread):
    def __init__(
        self, members: list[Member], rank: int, store: Any, context: FailureContext, patience: float, timeout: float
    ) -> None:
        super().__init__(name="watch", daemon=True)
        self.members = members
        self.rank = rank
        self.store = store
        self.context = context
        self.patience = patience
        self.wake = threading.Event()
        self.is_over = False
        # At the timeout itself, NCCL's watchdog aborts the process.
        self._overdue_seconds = timeout - min(timeout / 4, 15)
        self._error: BaseException | None = None  # that unwound the main thread
        self._own_failure: Failure | None = None  # if this rank knows that the fault is its own
        self._unchanged: dict[str, tuple[object, float]] = {}  # a value, and for how many seconds it has been so
        self._nodes = list(dict.fromkeys(member.node for member in members))
        self._neighbours = _processes_of_the_same_node(members, rank)

        # torchrun ends all of a node's ranks as soon as one dies, and the main thread may be too blocked to run a
        # handler. So this thread reads the signals from a pipe.
        self._is_terminated = False
        self._signals, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if self.is_over:
            os._exit(128 + number)
        self._is_terminated = True

    def _must_terminate(self) -> bool:
        """Once training has begun, SIGTERM is a request to save, and has another handler."""
        with contextlib.suppress(BlockingIOError):
            got_sigterm = signal.SIGTERM in os.read(self._signals, 1024)
            if got_sigterm and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                self._is_terminated = True
        return self._is_terminated

    def share(self, failure: Failure, error: BaseException) -> None:
        """The main thread calls it with its own failure. It returns only if the ranks can't be made to agree."""
        is_symptom = failure.kind == "crash" and stacks.is_from_a_collective(error)
        self._error = error
        self._own_failure = None if is_symptom else failure
        self.wake.set()
        self.join(self.patience + 6 * _ROLL_CALL_SECONDS)

    def run(self) -> None:
        while not self.is_over:
            terminates = self._must_terminate()
            try:
                failure = self._look(terminates)
            except dist.DistError:
                # The store of a cancelled job may end before this rank does.
                failure = None if self.is_over or terminates else self._without_the_store()
            if failure:
                status = announce(failure, self.context.folder)
                plain_console().show_cursor()  # A progress bar hides it.
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                os._exit(status)
            if terminates:
                os._exit(128 + signal.SIGTERM)
            self.wake.wait(_TICK_SECONDS)
            self.wake.clear()

    def _look(self, terminates: bool) -> Failure | None:
        """One tick, which is the last if this rank `terminates`. Returns the verdict, if any rank raised the alarm."""
        if self._own_failure:
            self.store.compare_set("verdict", "", json.dumps(self._own_failure))
        if terminates:
            self.store.set(f"terminated/{self.rank}", "")
            is_alarmed = self._a_neighbour_was_lost_before_the_sigterm()
        else:
            is_alarmed = (
                self._error is not None
                or self._next_rank_is_lost()
                or self._next_node_is_silent()
                or self._a_collective_is_overdue()
            )
        if is_alarmed:
            self.store.compare_set("alarm", "", str(self.rank))
        if not self.store.check(["alarm"]):
            return None
        if not self.store.check(["verdict"]):
            self.store.set(f"answer/{self.rank}", json.dumps(self._answer()))
            raised_the_alarm = int(self.store.get("alarm")) == self.rank
            if raised_the_alarm or not self._waited_for("verdict", 3 * _ROLL_CALL_SECONDS):
                self._call_the_roll()
        return Failure(*json.loads(self.store.get("verdict")))

    def _unchanged_seconds(self, name: str, value: object) -> float:
        """Call it once a tick for each name."""
        last_value, seconds = self._unchanged.get(name, (None, 0.0))
        seconds = seconds + _TICK_SECONDS if value == last_value else 0.0
        self._unchanged[name] = (value, seconds)
        return seconds

    def _a_neighbour_was_lost_before_the_sigterm(self) -> bool:
        """torchrun sends SIGTERM when a rank dies, and also when the job is cancelled, which is no rank's fault."""
        lost = [rank for rank, process in self._neighbours.items() if state_of(process)]
        return not all(self.store.check([f"terminated/{rank}"]) for rank in lost)

    def _next_rank_is_lost(self) -> bool:
        """Returns whether the next rank of this node has died, or has been stopped for too long."""
        if not self._neighbours:
            return False
        following = min(self._neighbours, key=lambda other: (other - self.rank) % len(self.members))
        state = state_of(self._neighbours[following])
        if state and state[0] == DIED:
            return True
        seconds = self._unchanged_seconds("process", state)
        return state is not None and seconds >= self.patience

    def _next_node_is_silent(self) -> bool:
        """It also sends this node's heartbeat."""
        if len(self._nodes) == 1:
            return False
        own_node = self._nodes.index(self.members[self.rank].node)
        next_node = (own_node + 1) % len(self._nodes)
        self.store.add(f"beat/{own_node}", 1)
        beats = self.store.add(f"beat/{next_node}", 0)
        patience = self.patience if self.context.has_stepped else self.patience * _MORE_PATIENCE_AT_FIRST
        return self._unchanged_seconds("node", beats) >= patience

    def _a_collective_is_overdue(self) -> bool:
        """Reading the flight recorder takes long, so it is read only when a step is late, and every other second."""
        step_seconds = self._unchanged_seconds("iteration", self.context.iteration)
        if step_seconds < self._overdue_seconds / 2 or step_seconds % 2 != 0:
            return False
        pending = [entry for entry in stacks.collectives() if not entry["retired"]]
        return any(stacks.age(entry) > self._overdue_seconds for entry in pending)

    def _answer(self) -> Answer:
        seen = []
        for rank, process in self._neighbours.items():
            state = state_of(process)
            if state:
                seen.append((rank, *state))
        waits, report = stacks.snapshot(self._error)
        return Answer(waits, report, seen)

    def _waited_for(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.store.check([key]):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_TICK_SECONDS / 5)
        return True

    def _call_the_roll(self) -> None:
        """Collects the answers, and posts the verdict unless another rank is first."""
        answers: dict[int, Answer] = {}
        missing = set(range(len(self.members)))
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while missing and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 5)
            if self.store.check(["verdict"]):
                return
            have_answered = [rank for rank in missing if self.store.check([f"answer/{rank}"])]
            for rank in have_answered:
                answers[rank] = Answer(*json.loads(self.store.get(f"answer/{rank}")))
                missing.discard(rank)
                missing -= {lost_rank for lost_rank, _, _ in answers[rank].seen}
        symptom = str(self._error or "it is near the timeout")
        first_line = symptom.strip().partition("\n")[0]
        verdict = blame(self.members, answers, self.rank, first_line[:300])
        self.store.compare_set("verdict", "", json.dumps(self._failure_with_stacks(verdict, answers)))

    def _without_the_store(self) -> Failure:
        """The store goes with the first node, which may have recorded why."""
        known = recorded(self.context.folder) or self._own_failure
        if known:
            return known
        answers = {self.rank: self._answer()}
        if answers[self.rank].seen:
            verdict = blame(self.members, answers, self.rank, symptom="")
        else:
            verdict = Verdict([0], "node_lost", "has stopped answering, with the job's store on its node")
        return self._failure_with_stacks(verdict, answers)

    def _failure_with_stacks(self, verdict: Verdict, answers: dict[int, Answer]) -> Failure:
        """Writes the answers' reports to the run's folder, and returns a failure whose message points at them."""
        culprit = verdict.ranks[0]
        ended_by = signal_that_ended(culprit, is_dead=verdict.kind == DIED)
        if ended_by:
            verdict = Verdict([culprit], DIED, ended_by)
        failure = verdict.as_failure(self.members, self.context.iteration)

        advice = " The same command resumes from the last checkpoint."
        assert self.context.folder
        path = self.context.folder / STACKS
        with contextlib.suppress(OSError):
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                lock(file, wait=True)
                for rank, answer in sorted(answers.items()):
                    file.write(f"=== Rank {rank} on {self.members[rank].host}\n{answer.report}\n\n")
            advice += f" Each live rank's stack and last collectives are in {path}."
        return failure._replace(message=failure.message + advice)
