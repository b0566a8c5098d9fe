"""Cuts prompts into pieces, so that a beginning that several share is computed once.

GDN's state can't be cut back to an earlier token as a KV cache can. But all prompts are known beforehand: taken in
sorted order, they walk their prefix tree depth first, and a state is saved just where the tree branches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

MAX_SAVED = 8  # branches above one prompt
MIN_SHARED = 16  # tokens. Fewer are sooner computed again than copied.


@dataclass(frozen=True)
class Piece:
    """Saved states are numbered from 0."""

    prompt: int
    start: int
    stop: int
    source: int | None  # the saved state that holds the tokens before it
    target: int | None  # None for a prompt's last piece, which goes into the request's own slot


def pieces(prompts: Sequence[np.ndarray], longest: int, reuse: bool) -> Iterator[Piece]:
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes() if reuse else b"")
    shared = [_shareable(prompts[a], prompts[b]) if reuse else 0 for a, b in pairwise(order)] + [0]
    next_lower = _next_lower(shared)
    saved: list[int] = []  # the length of each saved state
    for place, prompt in enumerate(order):
        while saved and saved[-1] > shared[place - 1]:
            saved.pop()
        start, source = (saved[-1], len(saved) - 1) if saved else (0, None)
        branches, later = [], place
        while shared[later] > start:
            branches.append(shared[later])
            later = next_lower[later]
        for branch in reversed(branches):
            if branch - start >= MIN_SHARED and len(saved) < MAX_SAVED:
                yield from _saving(prompt, start, branch, source, len(saved), longest)
                start, source = branch, len(saved)
                saved.append(branch)
        end = len(prompts[prompt])
        if (last := end - 1 - (end - 1 - start) % longest) > start:
            yield from _saving(prompt, start, last, source, len(saved), longest)
            start, source = last, len(saved)
        yield Piece(prompt, start, end, source, None)


def _saving(prompt: int, start: int, stop: int, source: int | None, target: int, longest: int) -> Iterator[Piece]:
    for first in range(start, stop, longest):
        yield Piece(prompt, first, min(first + longest, stop), source if first == start else target, target)


def _shareable(a: np.ndarray, b: np.ndarray) -> int:
    """Returns one token fewer than they have in common, since the MTP head's row t reads token t + 1."""
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return max(0, (int(differing[0]) if len(differing) else length) - 1)


def _next_lower(values: list[int]) -> list[int]:
    """Returns where the first lower value after each one is."""
    found, waiting = [len(values) - 1] * len(values), list[int]()
    for place, value in enumerate(values):
        while waiting and values[waiting[-1]] > value:
            found[waiting.pop()] = place
        waiting.append(place)
    return found
