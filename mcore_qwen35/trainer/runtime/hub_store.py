"""Lets one rank call the Hub for all, through the job's rendezvous store, before torch.distributed is initialised."""

import contextlib
import functools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mcore_qwen35.console import global_rank, launched_ranks
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE, node_scratch
from mcore_qwen35.trainer.runtime.store import connect
from mcore_qwen35.weights.sources import hub

# A download may take any time. The rank that makes it shows that it lives, and only silence ends a wait.
_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 60.0
_STRAGGLER_SECONDS = 600.0


def share_hub_calls() -> None:
    """Makes this rank share its Hub calls with the others. It connects at the first call, unless it is the host."""
    if (ranks := launched_ranks()) and ranks > 1:
        hub.share_with(StorePeers(ranks))


class StorePeers:
    """Whichever rank comes first asks, so no rank waits for a call that another never makes.

    torchrun's store outlives a restart, and its nodes count restarts differently. So keys name no attempt: an earlier
    attempt's answers stay good, its failure is known by its time, and its leases lapse.
    """

    def __init__(self, ranks: int) -> None:
        self.node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}/{node_scratch()}"
        self._ranks, self._started = ranks, time.time()
        has_host = RENDEZVOUS_VARIABLE in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._is_host = not has_host and global_rank() == 0 and "MASTER_PORT" in os.environ
        if self._is_host:
            self._store.num_keys()  # It serves from now on, since another rank may ask while this one waits for a lock.

    @functools.cached_property
    def _store(self) -> Any:
        return connect("hub", _STRAGGLER_SECONDS, self._is_host)

    def once(self, question: str, ask: Callable[[], str]) -> str:
        answer, lease, token = f"answer/{question}", f"lease/{question}", secrets.token_hex(8)
        with _store_errors():
            for lapsed in self._poll(lease, _SILENCE_SECONDS):
                if self._store.check([answer]):
                    break
                if self._store.compare_set(lease, lapsed or "", token).decode() == token:
                    with self._holding(lease, token):
                        # The last holder may have answered or failed just before it let go.
                        if not self._store.check([answer]):
                            self._raise_failure()
                            self._store.compare_set(answer, "", self._telling_failure(ask))
                    break
            return self._read(answer)

    def wait_for_all(self, question: str) -> None:
        """Keeps a slow node's download from counting against the process group's timeout."""
        with _store_errors():
            if self._store.add(f"arrived/{question}", 1) >= self._ranks:
                self._store.set(f"complete/{question}", "1")
            for lapsed in self._poll("beat", _STRAGGLER_SECONDS):
                # With no download under way, a missing rank is for the process group to report.
                if lapsed is not None or self._store.check([f"complete/{question}"]):
                    return

    def _poll(self, key: str, patience: float) -> Iterator[str | None]:
        """Yields None again and again, or the key's value once that has not changed for `patience` seconds."""
        value, since, pause = "", time.monotonic(), 0.01
        while True:
            self._raise_failure()
            if (latest := self._read(key)) != value:
                value, since = latest, time.monotonic()
            yield value if time.monotonic() - since > patience else None
            time.sleep(pause := min(1.2 * pause, _BEAT_SECONDS))

    @contextlib.contextmanager
    def _holding(self, lease: str, token: str) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # the main thread reports a lost store
                while not done.wait(_BEAT_SECONDS):
                    for key in (lease, "beat"):
                        self._store.set(key, f"{token}/{time.monotonic()}")

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._store.set(lease, "")

    def _telling_failure(self, ask: Callable[[], str]) -> str:
        try:
            return ask()
        except UserError as error:
            self._store.set("failure", json.dumps([time.time(), str(error)]))
            raise

    def _raise_failure(self) -> None:
        if failure := self._read("failure"):
            when, message = json.loads(failure)
            if when > self._started:
                raise UserError(message)

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    import torch.distributed as dist

    try:
        yield
    except dist.DistError as error:
        reason = str(error).strip().partition("\n")[0]
        raise RunError(f"Rank {global_rank()} lost the job's first node while waiting for the Hub: {reason}") from None
