"""Lets one rank call the Hub for all, through the job's rendezvous store, before torch.distributed is initialised.

A download may take any time, so the others wait for it without a timeout. If its rank dies, the launcher ends them.
"""

import contextlib
import functools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from mcore_qwen35.console import global_rank, launched_ranks
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE, node_scratch
from mcore_qwen35.trainer.runtime.store import connect
from mcore_qwen35.weights.sources import hub

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 2.0
_STRAGGLER_SECONDS = 600.0  # how long to wait for a rank that is not downloading


def share_hub_calls() -> None:
    """Makes this rank share its Hub calls with the others. It connects at the first call, unless it is the host."""
    ranks = launched_ranks()
    if ranks and ranks > 1:
        hub.share_with(StorePeers(ranks))


class StorePeers:
    """The first rank to come with a question claims it and asks, so no rank waits for a call that another never makes.

    torchrun's store outlives a restart, and its nodes count restarts differently, so keys can't name the attempt. An
    earlier attempt's answers stay good. Its claims and its failure are known by their times, and are ignored.
    """

    def __init__(self, ranks: int) -> None:
        self.node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}/{node_scratch()}"
        self._ranks = ranks
        uses_torchruns_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._attempt_began = time.time() if uses_torchruns_store else 0.0  # Any other store is new.
        has_host = uses_torchruns_store or RENDEZVOUS_VARIABLE in os.environ
        self._is_host = not has_host and global_rank() == 0 and "MASTER_PORT" in os.environ
        if self._is_host:
            self._store.num_keys()  # It serves from now on, since another rank may ask while this one waits for a lock.

    @functools.cached_property
    def _store(self) -> Any:
        return connect("hub", _STRAGGLER_SECONDS, self._is_host)

    def once(self, question: str, ask: Callable[[], str]) -> str:
        """Returns what `ask` gave on the first rank that came with `question`, or raises that rank's error."""
        answer_key = f"answer/{question}"
        with _store_errors():
            self._raise_failure()
            if not self._store.check([answer_key]) and self._claim(question):
                self._store.compare_set(answer_key, "", self._ask_and_share_failure(ask))
            self._wait_until(lambda: self._store.check([answer_key]))
            return self._read(answer_key)

    def wait_for_all(self, question: str) -> None:
        """Keeps a slow node's download from counting against the process group's timeout."""
        deadline = time.monotonic() + _STRAGGLER_SECONDS

        def may_go_on() -> bool:
            nonlocal deadline
            if self._store.check([f"complete/{question}"]):
                return True
            if time.monotonic() < deadline:
                return False
            deadline = time.monotonic() + _STRAGGLER_SECONDS
            # With no download under way, a missing rank is for the process group to report.
            return not self._is_downloading()

        with _store_errors():
            if self._store.add(f"arrived/{question}", 1) >= self._ranks:
                self._store.set(f"complete/{question}", "1")
            self._wait_until(may_go_on)

    def _claim(self, question: str) -> bool:
        """Returns whether this rank is the one to ask."""
        key = f"claim/{question}"
        found = self._read(key)
        if self._is_of_this_attempt(found):
            return False
        own = _with_time(secrets.token_hex(8))
        if self._store.compare_set(key, found, own).decode() != own:
            return False
        self._store.append("claimed", json.dumps(question) + "\n")
        return True

    def _is_downloading(self) -> bool:
        """Returns whether any rank has claimed a question, and not yet answered it."""
        for line in self._read("claimed").splitlines():
            question = json.loads(line)
            is_answered = self._store.check([f"answer/{question}"])
            if not is_answered and self._is_of_this_attempt(self._read(f"claim/{question}")):
                return True
        return False

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        pause = _FIRST_PAUSE_SECONDS
        self._raise_failure()
        while not condition():
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
            self._raise_failure()

    def _ask_and_share_failure(self, ask: Callable[[], str]) -> str:
        try:
            return ask()
        except UserError as error:
            self._store.set("failure", _with_time(str(error)))
            raise

    def _raise_failure(self) -> None:
        failure = self._read("failure")
        if self._is_of_this_attempt(failure):
            raise UserError(json.loads(failure)["text"])

    def _is_of_this_attempt(self, value: str) -> bool:
        return bool(value) and json.loads(value)["time"] > self._attempt_began

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""


def _with_time(text: str) -> str:
    return json.dumps({"time": time.time(), "text": text})


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    import torch.distributed as dist

    try:
        yield
    except dist.DistError as error:
        reason = str(error).strip().partition("\n")[0]
        raise RunError(f"Rank {global_rank()} lost the job's first node while waiting for the Hub: {reason}") from None
