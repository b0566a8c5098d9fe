"""Names the rank at fault, from a roll call's answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mcore_qwen35.trainer.runtime.failures.record import NOW, Failure

DIED, FROZEN = "rank_died", "rank_frozen"


class Member(NamedTuple):
    host: str
    node: str  # Ranks of one node can see each other's processes.
    pid: int
    started: float


class Answer(NamedTuple):
    waits: bool  # for other ranks
    report: str
    seen: list[tuple[int, str, str]]  # the ranks of its node whose processes don't run: rank, kind, and in words


def blame(members: Sequence[Member], answers: Mapping[int, Answer], caller: int, symptom: str) -> Failure:
    """A process that is seen to be gone or stopped comes first, since a healthy rank may be too blocked to answer."""
    seen = sorted({(kind, rank, what) for answer in answers.values() for rank, kind, what in answer.seen})
    absent = [rank for rank in range(len(members)) if rank not in answers]
    answering = {members[rank].node for rank in answers}
    if seen:
        kind, _, what = seen[0]
        ranks = [rank for held, rank, _ in seen if held == kind]
    elif ranks := [rank for rank in absent if members[rank].node not in answering]:
        kind, what = "node_lost", "has stopped answering, with all of its node"
    elif ranks := absent:
        kind, what = "hang", "runs, but doesn't answer"
    elif ranks := [rank for rank, answer in sorted(answers.items()) if not answer.waits]:
        kind, what = "hang", "is stuck outside any collective, while others wait for it"
    else:
        ranks, kind, what = [caller], "hang", f"gave up on a collective, though all ranks answer and wait ({symptom})"
    return failure_of(members, ranks, kind, what)


def failure_of(members: Sequence[Member], ranks: Sequence[int], kind: str, what: str) -> Failure:
    rank, *others = ranks
    also = f" (and rank{'s' * (len(others) > 1)} {', '.join(map(str, others[:15]))}{', ...' * (len(others) > 15)})"
    when = f" at iteration {NOW.iteration}" if NOW.iteration else ""
    message = f"Rank {rank} on {members[rank].host}{also * bool(others)} {what}, so all ranks end{when}."
    return Failure(kind, rank, members[rank].host, NOW.iteration, message)
