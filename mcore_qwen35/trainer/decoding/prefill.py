"""Cuts prompts into pieces, so that a beginning that several share is computed once.

GDN's state can't be cut back to an earlier token as a KV cache can. But all prompts are known beforehand: taken in
sorted order, they walk their prefix tree depth first, and a state is saved just where the tree branches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

MAX_SAVED = 8  # branches above one prompt
MIN_SHARED = 16  # tokens. A shorter prefix is faster to recompute than to copy.


@dataclass(frozen=True)
class Piece:
    """Tokens `start:stop` of prompt number `prompt`. Saved states are numbered from 0."""

    prompt: int
    start: int
    stop: int
    source: int | None  # the saved state that holds the tokens before it
    target: int | None  # the saved state that it fills. None for a prompt's last piece: that fills the request's slot.

    @property
    def length(self) -> int:
        return self.stop - self.start


def pieces(prompts: Sequence[np.ndarray], longest: int, reuse: bool) -> Iterator[Piece]:
    """Yields the pieces in the order in which they must run, none longer than `longest` tokens.

    Without `reuse`, the prompts keep their order and share nothing.
    """
    order = list(range(len(prompts)))
    if reuse:
        order.sort(key=lambda index: prompts[index].tobytes())
    # What each prompt, in that order, shares with the next.
    shared = [_shareable(prompts[a], prompts[b]) if reuse else 0 for a, b in pairwise(order)] + [0]
    next_lower = _next_lower(shared)
    saved: list[int] = []  # the length of each saved state, from the root down
    for place, prompt in enumerate(order):
        # Drop the states that are no prefix of this prompt, and start from the longest that is.
        while saved and saved[-1] > shared[place - 1]:
            saved.pop()
        start = saved[-1] if saved else 0
        source = len(saved) - 1 if saved else None

        # Save a state at each point where a later prompt leaves this one.
        branches = []
        later = place
        while shared[later] > start:
            branches.append(shared[later])
            later = next_lower[later]
        for branch in reversed(branches):
            if branch - start >= MIN_SHARED and len(saved) < MAX_SAVED:
                yield from _saving(prompt, start, branch, source, len(saved), longest)
                start = branch
                source = len(saved)
                saved.append(branch)

        # If the rest is several pieces, all but the last go through a spare saved state.
        end = len(prompts[prompt])
        last_start = start + (end - 1 - start) // longest * longest
        if last_start > start:
            yield from _saving(prompt, start, last_start, source, len(saved), longest)
            start = last_start
            source = len(saved)
        yield Piece(prompt, start, end, source, None)


def _saving(prompt: int, start: int, stop: int, source: int | None, target: int, longest: int) -> Iterator[Piece]:
    """Yields the pieces that leave the prompt's first `stop` tokens in the saved state `target`."""
    for first in range(start, stop, longest):
        yield Piece(prompt, first, min(first + longest, stop), source if first == start else target, target)


def _shareable(a: np.ndarray, b: np.ndarray) -> int:
    """Returns one token fewer than they have in common, since the MTP head's row t reads token t + 1."""
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    common = int(differing[0]) if len(differing) else length
    return max(0, common - 1)


def _next_lower(values: list[int]) -> list[int]:
    """Returns where the first lower value after each one is."""
    found = [len(values) - 1] * len(values)
    waiting: list[int] = []  # the places that no lower value has followed yet
    for place, value in enumerate(values):
        while waiting and values[waiting[-1]] > value:
            found[waiting.pop()] = place
        waiting.append(place)
    return found
