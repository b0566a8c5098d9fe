"""Names the rank at fault, from a roll call's answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mcore_qwen35.trainer.runtime.failures.record import Failure

DIED = "rank_died"
FROZEN = "rank_frozen"
_SHOWN_RANKS = 15


class Member(NamedTuple):
    """A rank's process."""

    host: str
    node: str  # Ranks of one node can see each other's processes.
    pid: int
    started: float


class Answer(NamedTuple):
    """What a rank says when the roll is called."""

    waits: bool  # for other ranks
    report: str  # its stacks and last collectives
    seen: list[tuple[int, str, str]]  # the ranks of its node whose processes don't run: rank, kind, and in words


class Verdict(NamedTuple):
    ranks: Sequence[int]  # at fault
    kind: str  # in failure.json
    what: str  # It follows the ranks in the message.

    def as_failure(self, members: Sequence[Member], iteration: int | None) -> Failure:
        rank, *others = self.ranks
        host = members[rank].host
        also = ""
        if others:
            noun = "ranks" if len(others) > 1 else "rank"
            shown = ", ".join(str(other) for other in others[:_SHOWN_RANKS])
            more = ", ..." if len(others) > _SHOWN_RANKS else ""
            also = f" (and {noun} {shown}{more})"
        when = f" at iteration {iteration}" if iteration else ""
        message = f"Rank {rank} on {host}{also} {self.what}, so all ranks end{when}."
        return Failure(self.kind, rank, host, iteration, message)


def blame(members: Sequence[Member], answers: Mapping[int, Answer], caller: int, symptom: str) -> Verdict:
    """A process that is seen to be gone or stopped comes first, since a healthy rank may be too blocked to answer.

    Args:
        answers: By rank. One that is missing did not answer.
        caller: The rank that called the roll, which is named if nothing points at another.
        symptom: What made it call the roll.
    """
    seen = sorted({(kind, rank, what) for answer in answers.values() for rank, kind, what in answer.seen})
    if seen:
        first_kind, _, what = seen[0]
        return Verdict([rank for kind, rank, _ in seen if kind == first_kind], first_kind, what)

    absent = [rank for rank in range(len(members)) if rank not in answers]
    answering_nodes = {members[rank].node for rank in answers}
    on_silent_nodes = [rank for rank in absent if members[rank].node not in answering_nodes]
    if on_silent_nodes:
        return Verdict(on_silent_nodes, "node_lost", "has stopped answering, with all of its node")
    if absent:
        return Verdict(absent, "hang", "runs, but doesn't answer")

    not_waiting = [rank for rank in sorted(answers) if not answers[rank].waits]
    if not_waiting:
        return Verdict(not_waiting, "hang", "is stuck outside any collective, while others wait for it")
    return Verdict([caller], "hang", f"gave up on a collective, though all ranks answer and wait ({symptom})")
