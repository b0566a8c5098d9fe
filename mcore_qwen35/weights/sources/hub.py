"""Downloads from the Hub: once for a job, at one commit, and again only on nodes that can't see the files."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

_ANSWERS_VARIABLE = "MCORE_QWEN35_HUB_ANSWERS"
_COMMIT = re.compile(r"[0-9a-f]{40}")

# It takes a commit, or None for the revision that the user named. It returns a folder and the files that it put there.
Download = Callable[[str | None], tuple[Path, list[Path]]]


class Peers(Protocol):
    """The job's other ranks. Reaching them takes torch, so the command line supplies this."""

    node: str

    def once(self, question: str, ask: Callable[[], str]) -> str:
        """Returns what `ask` gave on the first rank that came with `question`."""

    def wait_for_all(self, question: str) -> None:
        """Returns when every rank has come with `question`."""


_peers: Peers | None = None
_answers: dict[str, str] = {}
_commits: dict[str, str] = {}  # by repository


def share_with(peers: Peers) -> None:
    global _peers
    _peers = peers
    _answers.update(json.loads(os.environ.get(_ANSWERS_VARIABLE, "{}")))


def pass_answers_to_ranks() -> None:
    """Lets the ranks that this process starts have what it has already heard."""
    if _answers:
        os.environ[_ANSWERS_VARIABLE] = json.dumps(_answers)


def download_once(repository: str, part: str, download: Download, collective: bool = False) -> tuple[Path, list[Path]]:
    """Returns this node's folder and files for a part of a repository. All its parts come from one commit.

    With `collective`, every rank must call it, and none returns while a node is still downloading.
    """

    def ask() -> str:
        folder, files = download(_commits.get(repository))
        return json.dumps([str(folder), [str(file.relative_to(folder)) for file in files]])

    question = f"{repository}/{part}"
    folder, files = _once(question, ask)
    # The caches of huggingface_hub and of datasets both name a download's folder for its commit.
    if _COMMIT.fullmatch(folder.name):
        _commits[repository] = folder.name
    if _peers and not all(file.exists() for file in files):
        folder, files = _once(f"{question}/{_peers.node}", ask)
    if _peers and collective:
        _peers.wait_for_all(question)
    return folder, files


def _once(question: str, ask: Callable[[], str]) -> tuple[Path, list[Path]]:
    if question not in _answers:
        _answers[question] = _peers.once(question, ask) if _peers else ask()
    folder, names = json.loads(_answers[question])
    return Path(folder), [Path(folder, name) for name in names]
