"""Plays the ranks' recorded transfers against each other, by NCCL's rules.

A communicator runs what a rank posts on it in order. A send and its receive, or a collective, end only once they are
first in line on all of their ranks. A batch of sends and receives uses its group's communicator, and one that is posted
alone has a communicator for its pair of ranks.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

_MATCHING_KIND = {"send": "recv", "recv": "send"}


class Transfer(NamedTuple):
    """One rank's side of a send, a receive or a collective."""

    kind: str
    group: Hashable
    peers: tuple[int, ...]  # global ranks: the other end, or all of a collective's
    shape: str
    line: str

    def __str__(self) -> str:
        return f"{self.kind} of {self.shape} at {self.line}"


class Post(NamedTuple):
    """A rank hands transfers to NCCL."""

    number: int
    transfers: tuple[Transfer, ...]
    is_batch: bool


class Wait(NamedTuple):
    """A rank blocks until the transfers of the `Post` with this number have ended."""

    number: int


Event = Post | Wait


class _Rank:
    def __init__(self, rank: int, events: Sequence[Event]) -> None:
        self.rank = rank
        self.events = deque(events)
        # Both hold the same lists, each with the transfers of one post that have not ended.
        self.unfinished: dict[int, list[Transfer]] = {}  # by the post's number
        self.queues: dict[Hashable, deque[list[Transfer]]] = defaultdict(deque)  # by communicator

    def run_until_blocked(self) -> None:
        while self.events:
            event = self.events[0]
            if isinstance(event, Post):
                self._post(event)
            elif self.unfinished.get(event.number):
                return
            self.events.popleft()

    def _post(self, post: Post) -> None:
        first = post.transfers[0]
        pair = None if post.is_batch else frozenset((self.rank, *first.peers))
        transfers = list(post.transfers)
        self.unfinished[post.number] = transfers
        self.queues[first.group, pair].append(transfers)

    def first_in_line(self, communicator: Hashable) -> list[Transfer]:
        """Returns the unfinished transfers of the communicator's oldest post that has any."""
        queue = self.queues.get(communicator)
        while queue and not queue[0]:
            queue.popleft()
        return queue[0] if queue else []


def find_fault(events: Mapping[int, Sequence[Event]], names: Mapping[int, str]) -> str | None:
    """Returns what would go wrong among some ranks, if anything. Other ranks are taken to keep up.

    Args:
        events: What each rank posted and waited for, in order, by global rank.
        names: What the message calls each of these ranks.
    """
    ranks = {rank: _Rank(rank, its_events) for rank, its_events in events.items()}
    made_progress = True
    while made_progress:
        made_progress = False
        for rank in ranks.values():
            rank.run_until_blocked()
        for rank in ranks.values():
            for communicator in list(rank.queues):
                ready = rank.first_in_line(communicator)
                for transfer in list(ready):
                    matches = _matches_on_peers(transfer, rank, communicator, ranks)
                    if matches is None:
                        continue
                    for peer, match in matches:
                        if match.shape != transfer.shape:
                            return f"{names[rank.rank]}'s {transfer} meets {names[peer.rank]}'s {match}."
                        peer.first_in_line(communicator).remove(match)
                    ready.remove(transfer)
                    made_progress = True
    stuck = []
    for rank in ranks.values():
        unfinished = list(chain.from_iterable(rank.unfinished.values()))
        if unfinished:
            stuck.append(f"{names[rank.rank]} at its {unfinished[0]}")
    return f"These would wait for ever: {'; '.join(stuck)}." if stuck else None


def _matches_on_peers(
    transfer: Transfer, rank: _Rank, communicator: Hashable, ranks: Mapping[int, _Rank]
) -> list[tuple[_Rank, Transfer]] | None:
    """Returns each recorded peer with its side of `transfer`, or None while a peer doesn't have that first in line."""
    kind = _MATCHING_KIND.get(transfer.kind, transfer.kind)
    peers = [ranks[peer] for peer in transfer.peers if peer in ranks and peer != rank.rank]
    matches = []
    for peer in peers:
        candidates = [
            each for each in peer.first_in_line(communicator) if each.kind == kind and rank.rank in each.peers
        ]
        if not candidates:
            return None
        matches.append((peer, candidates[0]))
    return matches
