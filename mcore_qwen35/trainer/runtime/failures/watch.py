"""A thread on each rank that notices when another is lost, and has all of them end with the same message.

Ranks of one node look at each other's processes. A heartbeat from each rank would not do: a healthy one can hold
Python's lock for minutes, inside a compiler or a CUDA call. Nodes beat through the job's store, for which any one of
their ranks is enough. Whoever notices something calls the roll, and the answers decide who is at fault.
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
from mcore_qwen35.trainer.runtime.failures.record import NOW, STACKS, Failure, announce, recorded
from mcore_qwen35.trainer.runtime.failures.verdict import DIED, FROZEN, Answer, Member, blame, failure_of
from mcore_qwen35.trainer.runtime.launch import ENDED, WATCHING, node_scratch
from mcore_qwen35.trainer.runtime.store import Impatient, connect
from mcore_qwen35.weights.files import lock

# Patience is counted in ticks, and not by the clock, so that a job which was suspended whole goes on.
_TICK_SECONDS = 0.5
_ROLL_CALL_SECONDS = 5.0
# Until a step has ended, all ranks of a node may sit in one long call that compiles or connects.
_MORE_PATIENCE_AT_FIRST = 10


@contextlib.contextmanager
def watching(group: dist.ProcessGroup, patience: float, timeout: float) -> Iterator[None]:
    """All ranks enter it. After an exception the watch stays, for `report_failure`. Both times are in seconds."""
    if group.size() == 1:
        yield
        return
    host, gathered = socket.gethostname(), list[Any]([None] * group.size())
    own = Member(host, f"{host}/{os.environ.get('GROUP_RANK')}", os.getpid(), psutil.Process().create_time())
    dist.all_gather_object(gathered, (own, secrets.token_hex(8)), group)
    # The store outlives a restart by torchrun, so each launch has keys of its own.
    store = Impatient(connect(f"watch-{gathered[0][1]}", timeout), max(patience, _ROLL_CALL_SECONDS))
    watch = _Watch([member for member, _ in gathered], group.rank(), store, patience, timeout)
    NOW.share = watch.share
    if (scratch := node_scratch()) and scratch.is_dir():
        (scratch / WATCHING).touch()
    watch.start()
    yield
    dist.barrier(group)  # A node that stopped beating while another is still at work would be taken for lost.
    NOW.share, watch.is_over = None, True
    watch.wake.set()
    watch.join(_ROLL_CALL_SECONDS)
    if scratch:
        (scratch / WATCHING).unlink(missing_ok=True)  # No rank will report a death during the export.


class _Watch(threading.Thread):
    def __init__(self, members: list[Member], rank: int, store: Any, patience: float, timeout: float) -> None:
        super().__init__(name="watch", daemon=True)
        self.members, self.rank, self.store, self.patience = members, rank, store, patience
        self.wake, self.is_over = threading.Event(), False
        # At the timeout itself, NCCL's watchdog aborts the process.
        self._overdue = timeout - min(timeout / 4, 15)
        self._error: BaseException | None = None
        self._own: Failure | None = None
        self._since: dict[str, tuple[object, float]] = {}
        self._nodes = list(dict.fromkeys(member.node for member in members))
        self._neighbours: dict[int, psutil.Process] = {}
        for other, member in enumerate(members):
            with contextlib.suppress(psutil.Error):  # Each rank may have a container of its own.
                is_near = member.node == members[rank].node and other != rank
                if is_near and abs((process := psutil.Process(member.pid)).create_time() - member.started) < 2:
                    self._neighbours[other] = process

        # torchrun ends all of a node's ranks as soon as one dies, and the main thread may be too blocked to hear it.
        self._is_terminated, (self._signals, heard) = False, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(heard, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if self.is_over:
            os._exit(128 + number)
        self._is_terminated = True

    def _must_terminate(self) -> bool:
        """Once training has begun, the signal is a request to save, and has another handler."""
        with contextlib.suppress(BlockingIOError):
            is_heard = signal.SIGTERM in os.read(self._signals, 1024)
            self._is_terminated |= is_heard and signal.getsignal(signal.SIGTERM) == self._on_sigterm
        return self._is_terminated

    def share(self, failure: Failure, error: BaseException) -> None:
        """It returns only if the thread can't get the ranks to agree."""
        is_symptom = failure.kind == "crash" and stacks.is_from_a_collective(error)
        self._error, self._own = error, None if is_symptom else failure
        self.wake.set()
        self.join(self.patience + 6 * _ROLL_CALL_SECONDS)

    def run(self) -> None:
        while not self.is_over:
            terminates = self._must_terminate()
            try:
                failure = self._look(suspects_all=terminates)
            except dist.DistError:
                failure = None if self.is_over else self._without_the_store()
            if failure:
                status = announce(failure)
                plain_console().show_cursor()  # A progress bar hides it.
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                os._exit(status)
            if terminates:
                os._exit(128 + signal.SIGTERM)
            self.wake.wait(_TICK_SECONDS)
            self.wake.clear()

    def _look(self, suspects_all: bool) -> Failure | None:
        if self._own:
            self.store.compare_set("verdict", "", json.dumps(self._own))
        if self._error or self._suspects() or (suspects_all and any(map(self._state_of, self._neighbours))):
            self.store.compare_set("alarm", "", str(self.rank))
        if not self.store.check(["alarm"]):
            return None
        if not self.store.check(["verdict"]):
            self.store.set(f"answer/{self.rank}", json.dumps(self._answer()))
            is_caller = int(self.store.get("alarm")) == self.rank
            if is_caller or not self._waited_for("verdict", 3 * _ROLL_CALL_SECONDS):
                self._call_the_roll()
        return Failure(*json.loads(self.store.get("verdict")))

    def _unchanged_seconds(self, name: str, value: object) -> float:
        last, seconds = self._since.get(name, (None, 0.0))
        self._since[name] = value, seconds + _TICK_SECONDS if value == last else 0.0
        return self._since[name][1]

    def _suspects(self) -> bool:
        """Each rank looks at the next one of its node, and at the next node."""
        following = min(self._neighbours, key=lambda other: (other - self.rank) % len(self.members), default=None)
        if following is not None and (state := self._state_of(following)) and state[0] == DIED:
            return True
        if following is not None and self._unchanged_seconds("process", state) >= self.patience and state:
            return True
        if len(self._nodes) > 1:
            place = self._nodes.index(self.members[self.rank].node)
            self.store.add(f"beat/{place}", 1)
            beats = self.store.add(f"beat/{(place + 1) % len(self._nodes)}", 0)
            patience = self.patience * (1 if NOW.has_stepped else _MORE_PATIENCE_AT_FIRST)
            if self._unchanged_seconds("node", beats) >= patience:
                return True
        # Reading the recorder takes long, so it waits until a step is late.
        if (late := self._unchanged_seconds("iteration", NOW.iteration)) < self._overdue / 2 or late % 2:
            return False
        return any(not entry["retired"] and stacks.age(entry) > self._overdue for entry in stacks.collectives())

    def _state_of(self, rank: int) -> tuple[str, str] | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (status := self._neighbours[rank].status()) == psutil.STATUS_STOPPED:
                return FROZEN, "is frozen: its process is stopped"
            if status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                return None
        return DIED, "has died (a kill from outside, or by the kernel when the host's memory runs out)"

    def _answer(self) -> Answer:
        seen = [(rank, *state) for rank in self._neighbours if (state := self._state_of(rank))]
        return Answer(*stacks.snapshot(self._error), seen)

    def _waited_for(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_there := self.store.check([key])) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 5)
        return bool(is_there)

    def _call_the_roll(self) -> None:
        answers, deadline = dict[int, Answer](), time.monotonic() + _ROLL_CALL_SECONDS
        missing = set(range(len(self.members)))
        while missing and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 5)
            if self.store.check(["verdict"]):
                return
            for rank in [rank for rank in missing if self.store.check([f"answer/{rank}"])]:
                answers[rank] = Answer(*json.loads(self.store.get(f"answer/{rank}")))
                missing -= {rank, *(seen[0] for seen in answers[rank].seen)}
        symptom = str(self._error or "it is near the timeout").strip().partition("\n")[0][:300]
        failure = self._with_stacks(blame(self.members, answers, self.rank, symptom), answers)
        self.store.compare_set("verdict", "", json.dumps(failure))

    def _without_the_store(self) -> Failure:
        """The store goes with the first node, which may have recorded why."""
        if known := recorded() or self._own:
            return known
        answers = {self.rank: self._answer()}
        lost = failure_of(self.members, [0], "node_lost", "has stopped answering, with the job's store on its node")
        return self._with_stacks(
            blame(self.members, answers, self.rank, "") if answers[self.rank].seen else lost, answers
        )

    def _with_stacks(self, failure: Failure, answers: dict[int, Answer]) -> Failure:
        ended = (scratch := node_scratch()) and scratch / f"{ENDED}{failure.rank}"
        if ended and ended.exists():  # Our own launcher knows the signal.
            failure = failure_of(self.members, [failure.rank], DIED, ended.read_text())
        advice = " The same command resumes from the last checkpoint."
        with contextlib.suppress(OSError):
            assert NOW.folder
            with (NOW.folder / STACKS).open("a", encoding="utf-8", errors="backslashreplace") as file:
                lock(file, wait=True)
                for rank, answer in sorted(answers.items()):
                    file.write(f"=== Rank {rank} on {self.members[rank].host}\n{answer.report}\n\n")
            advice += f" Each live rank's stack and last collectives are in {NOW.folder / STACKS}."
        return failure._replace(message=failure.message + advice)
