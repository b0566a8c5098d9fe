"""What each pipeline rank does in a step under Megatron's schedules: its passes, and the transfers between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mcore_qwen35.layout.schedule import chunk_order


class Pass(NamedTuple):
    """It also names the transfer of what it made."""

    stage: int
    microbatch: int
    backward: bool


class Exchange(NamedTuple):
    """A transfer begins when both of its ranks have posted it."""

    posts: tuple[Pass, ...]
    waits: tuple[Pass, ...]


Program = list[Pass | Exchange]


def _blocking(*transfers: Pass | None) -> Exchange:
    real = tuple(filter(None, transfers))
    return Exchange(real, real)


@dataclass(frozen=True)
class Schedule:
    pp: int
    vp: int
    microbatches: int
    group_size: int  # `microbatch_group_size_per_vp_stage`
    overlap: bool  # `overlap_p2p_comm`
    paired: bool = False  # `overlap_moe_expert_parallel_comm`, which runs each forward pass beside a backward pass

    @property
    def stages(self) -> int:
        return self.pp * self.vp

    def warmup(self, rank: int) -> int:
        """Counts the forward passes before the first that a backward pass follows."""
        later = self.pp - rank - 1
        ahead = later if self.vp == 1 else 2 * later + (self.vp - 1) * self.group_size
        return min(ahead + self.paired, self.vp * self.microbatches)

    def in_direction(self, rank: int, backward: bool) -> list[Pass]:
        order = chunk_order(self.vp, self.microbatches, self.group_size, backward)
        return [Pass(chunk * self.pp + rank, microbatch, backward) for chunk, microbatch in order]

    def passes(self, rank: int) -> list[Pass]:
        forward, backward, warmup = self.in_direction(rank, False), self.in_direction(rank, True), self.warmup(rank)
        steady = [each for pair in zip(forward[warmup:], backward, strict=False) for each in pair]
        return forward[:warmup] + steady + backward[len(backward) - warmup :]

    def source(self, of: Pass) -> Pass | None:
        """Returns the pass whose transfer `of` reads."""
        stage = of.stage + 1 if of.backward else of.stage - 1
        return Pass(stage, of.microbatch, of.backward) if 0 <= stage < self.stages else None

    def sent(self, by: Pass) -> Pass | None:
        return None if by.stage == (0 if by.backward else self.stages - 1) else by

    def program(self, rank: int) -> Program:
        return list(self._plain(rank) if self.vp == 1 else self._interleaved(rank))

    def _plain(self, rank: int) -> Iterator[Pass | Exchange]:
        """While forward and backward passes alternate, a send and the next receive are one exchange."""
        passes, alternates = self.passes(rank), self.warmup(rank) < self.microbatches
        yield _blocking(self.source(passes[0]))
        for this, following in zip(passes, [*passes[1:], None], strict=True):
            yield this
            received = following and self.source(following)
            if alternates and following and following.backward != this.backward:
                yield _blocking(self.sent(this), received)
            else:
                yield from (_blocking(self.sent(this)), _blocking(received))

    def _receives(self, rank: int, backward: bool) -> list[Pass | None]:
        """Returns the receive that is posted before the first pass in a direction, and then after each.

        That is the next pass's input, except where the ring closes: there it is what the far end has just made.
        """
        closes = rank == (self.pp - 1 if backward else 0)
        made = [self.sent(each) for each in self.in_direction((rank + (1 if backward else -1)) % self.pp, backward)]
        return [None] * (self.pp * closes) + made + [None]

    def _interleaved(self, rank: int) -> Iterator[Pass | Exchange]:
        forward, backward, warmup = self.in_direction(rank, False), self.in_direction(rank, True), self.warmup(rank)
        inputs, gradients, steady = self._receives(rank, False), self._receives(rank, True), len(forward) - warmup
        yield _blocking(inputs[0])
        for index in range(warmup):
            joins = steady and index == warmup - 1 and not self.overlap
            yield forward[index]
            yield _blocking(self.sent(forward[index]), inputs[index + 1], gradients[0] if joins else None)
        if not steady:
            yield _blocking(gradients[0])
        elif self.overlap:
            yield Exchange(_blocking(gradients[0]).posts, ())
        earlier: list[Pass | None] = [None, None]  # each direction's send that is not yet waited for
        for index in range(steady):
            pair = ((forward[warmup + index], inputs[warmup + index + 1]), (backward[index], gradients[index + 1]))
            if self.paired:
                yield from (this for this, _ in pair)
            for this, received in pair:
                if not self.paired:
                    yield this
                if self.overlap:
                    yield Exchange(_blocking(self.sent(this), received).posts, _blocking(earlier[this.backward]).waits)
                    earlier[this.backward] = self.sent(this)
            if not self.overlap:
                yield _blocking(*(each for this, received in pair for each in (self.sent(this), received)))
        for index in range(steady, len(backward)):
            yield backward[index]
            yield _blocking(self.sent(backward[index]), gradients[index + 1])
