"""What passes between stages: a round of work for one group of requests, and its outcome.

A request's caches, on every stage, are those of its *slot*. A stage needs to know nothing else of a request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ImageSpan(NamedTuple):
    """One of a prompt's images. Only the first stage looks its pixels up."""

    request: int
    number: int
    start: int
    grid: tuple[int, int]


@dataclass(frozen=True)
class Block:
    """Rows of equal width in consecutive slots: one piece of a prompt, or each running row's last token and drafts."""

    slot: int
    tokens: list[list[int]]
    starts: list[int]  # the tokens that each row's caches hold so far
    is_tentative: bool = False  # the next round says how many of the tokens stay
    source: int | None = None  # for a piece: the slot whose caches it goes on from
    following: int | None = None  # for a piece that doesn't end its prompt: the prompt's next token
    images: tuple[ImageSpan, ...] = ()  # for a piece: its prompt's
    lags: list[int] | None = None  # for running rows: how far their images have set their positions back

    @property
    def slots(self) -> slice:
        return slice(self.slot, self.slot + len(self.starts))

    @property
    def width(self) -> int:
        return len(self.tokens[0])

    @property
    def size(self) -> int:
        return len(self.starts) * self.width


class Move(NamedTuple):
    """Copies the caches of one slot's first `length` tokens to another slot."""

    source: int
    target: int
    length: int


class Candidates(NamedTuple):
    """The distributions that one row's drafts were drawn from, where each has only a few tokens."""

    tokens: Any  # [drafts, k]
    probabilities: Any  # [drafts, k]


class Draw(NamedTuple):
    """A row that gets new tokens in this round."""

    at: int  # where its last known token is among the round's tokens. Its drafts follow.
    position: int  # of that token in the row
    drafts: list[int]
    uniforms: list[float]  # the random numbers of its next positions
    generated: list[int]  # for the presence penalty
    last: int  # the last position that the row may reach
    lag: int  # as in a block
    seen: Sequence[int] = ()  # for the repetition penalty: the prompt's tokens too
    # Where drafts are sampled: the drafter's [drafts, hidden] states, from which their distribution follows, or
    # their `Candidates`; a random number to judge each; and one to draw each of the next round's.
    draft_states: Any = None
    judging: Sequence[float] = ()
    drafting: Sequence[float] = ()


@dataclass(frozen=True)
class Round:
    """A stage applies `kept`, then `moves`, and then runs the blocks in order."""

    group: int
    first_slot: int  # the draws' slots follow from it
    drafts: int  # to make for each draw
    kept: list[int]  # tokens of each row of the group's last tentative block
    moves: list[Move]
    blocks: list[Block] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [token for block in self.blocks for row in block.tokens for token in row]

    def image_rows(self, ahead: int) -> Iterator[tuple[int, ImageSpan, slice]]:
        """Yields the start and the rows of each run of tokens that is an image's, or stands `ahead` before one."""
        at = 0
        for block in self.blocks:
            for image in block.images:
                offset = block.starts[0] + ahead - image.start
                rows = slice(max(0, offset), min(image.grid[0] * image.grid[1], offset + block.width))
                if rows.start < rows.stop:
                    yield at + rows.start - offset, image, rows
            at += block.size

    def image_places(self, ahead: int) -> list[int]:
        """Returns the place among the round's tokens of every row that `image_rows` yields."""
        places: list[int] = []
        for start, _, rows in self.image_rows(ahead):
            places.extend(range(start, start + rows.stop - rows.start))
        return places


class Verdict(NamedTuple):
    accepted: int
    token: int  # the target's own, after the accepted drafts


class Outcome(NamedTuple):
    """What the last stage makes of a round. Each field has an entry for each draw."""

    verdicts: list[Verdict]
    drafts: list[list[int]]
    draft_states: Any = None  # as in a `Draw`, where drafts are sampled
