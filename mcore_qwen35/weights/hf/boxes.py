"""Rectangular parts of a tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

BLOCK_ELEMENTS = 2**22  # the most that is read, converted or written at a time, unless one row is larger


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> tuple[int, ...]:
        """Returns the index just past the box, on each axis."""
        return tuple(start + length for start, length in zip(self.offset, self.shape, strict=True))

    def along(self, axis: int, start: int, length: int) -> "Box":
        """Returns this box, with another range on one axis."""
        offset, shape = list(self.offset), list(self.shape)
        offset[axis], shape[axis] = start, length
        return Box(tuple(offset), tuple(shape))

    def intersection(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.offset, other.offset))
        ends = (tuple(map(sum, zip(box.offset, box.shape, strict=True))) for box in (self, other))
        shape = tuple(end - first for end, first in zip(map(min, *ends), start, strict=True))
        return Box(start, shape) if min(shape) > 0 else None

    def inside(self, outer: "Box") -> tuple[slice, ...]:
        """Returns where this box lies in a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offset, outer.offset, strict=True))
        return tuple(slice(start, start + length) for start, length in zip(starts, self.shape, strict=True))

    def blocks(self, limit: int = BLOCK_ELEMENTS) -> Iterator["Box"]:
        """Cuts along the leading axes into parts of at most `limit` elements, each contiguous within this box."""
        axis = next((axis for axis, length in enumerate(self.shape[:-1]) if length > 1), None)
        if axis is None or self.size <= limit:
            yield self
            return
        step = max(1, limit // (self.size // self.shape[axis]))
        for start in range(0, self.shape[axis], step):
            yield from self.along(axis, self.offset[axis] + start, min(step, self.shape[axis] - start)).blocks(limit)

    def flat_range(self, start: int, stop: int, axis: int = 0) -> Iterator["Box"]:
        """Yields boxes that, in order, hold this box's elements from `start` to `stop`, counted row by row."""
        if start >= stop:
            return
        row = math.prod(self.shape[axis + 1 :])
        first, last = -(-start // row), stop // row

        def within_row(index: int, start: int, stop: int) -> Iterator[Box]:
            one = self.along(axis, self.offset[axis] + index, 1)
            return one.flat_range(start - index * row, stop - index * row, axis + 1)

        if first > last:
            yield from within_row(last, start, stop)
            return
        yield from within_row(first - 1, start, first * row)
        if last > first:
            yield self.along(axis, self.offset[axis] + first, last - first)
        yield from within_row(last, last * row, stop)


class Source(Protocol):
    """Somewhere that weights come from."""

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        """Fills `out`, which has the box's shape and may be on any device and of any dtype."""
