"""Plays the ranks' recorded transfers against each other, by NCCL's rules.

A communicator runs what a rank posts on it in order. A send and its receive, or a collective, end only once they are
first in line on all of their ranks. A batch of sends and receives uses its group's communicator, and one that is posted
alone has a communicator for its pair of ranks.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

_ANSWERED_BY = {"send": "recv", "recv": "send"}


class Transfer(NamedTuple):
    kind: str
    group: Hashable
    peers: tuple[int, ...]  # global ranks: the other end, or all of a collective's
    shape: str
    line: str

    def __str__(self) -> str:
        return f"{self.kind} of {self.shape} at {self.line}"


class Post(NamedTuple):
    number: int
    transfers: tuple[Transfer, ...]
    is_batch: bool


class Wait(NamedTuple):
    number: int


Event = Post | Wait


class _Rank:
    def __init__(self, rank: int, events: Sequence[Event]) -> None:
        self.rank, self.events = rank, deque(events)
        self.open: dict[int, list[Transfer]] = {}
        self.queues: dict[Hashable, deque[list[Transfer]]] = defaultdict(deque)

    def run_until_blocked(self) -> None:
        while self.events and not (isinstance(event := self.events[0], Wait) and self.open.get(event.number)):
            if isinstance(event := self.events.popleft(), Post):
                first = event.transfers[0]
                self.open[event.number] = list(event.transfers)
                pair = None if event.is_batch else frozenset((self.rank, *first.peers))
                self.queues[first.group, pair].append(self.open[event.number])

    def first_in_line(self, communicator: Hashable) -> list[Transfer]:
        queue = self.queues.get(communicator)
        while queue and not queue[0]:
            queue.popleft()
        return queue[0] if queue else []


def find_fault(events: Mapping[int, Sequence[Event]], names: Mapping[int, str]) -> str | None:
    """Returns what would go wrong among these global ranks, if anything. Other ranks are taken to keep up."""
    ranks = {rank: _Rank(rank, held) for rank, held in events.items()}
    is_moving = True
    while is_moving:
        is_moving = False
        for rank in ranks.values():
            rank.run_until_blocked()
        for rank in ranks.values():
            for communicator in list(rank.queues):
                for transfer in list(line := rank.first_in_line(communicator)):
                    others = [ranks[peer] for peer in transfer.peers if peer in ranks and peer != rank.rank]
                    answers = [_answer(other.first_in_line(communicator), transfer, rank.rank) for other in others]
                    if not all(answers):
                        continue
                    for other, answer in zip(others, answers, strict=True):
                        assert answer
                        if answer.shape != transfer.shape:
                            return f"{names[rank.rank]}'s {transfer} meets {names[other.rank]}'s {answer}."
                        other.first_in_line(communicator).remove(answer)
                    line.remove(transfer)
                    is_moving = True
    stuck = [
        f"{names[rank.rank]} at its {left[0]}"
        for rank in ranks.values()
        for left in [[transfer for held in rank.open.values() for transfer in held]]
        if left
    ]
    return f"These would wait for ever: {'; '.join(stuck)}." if stuck else None


def _answer(line: list[Transfer], transfer: Transfer, rank: int) -> Transfer | None:
    kind = _ANSWERED_BY.get(transfer.kind, transfer.kind)
    return next((each for each in line if each.kind == kind and rank in each.peers), None)
