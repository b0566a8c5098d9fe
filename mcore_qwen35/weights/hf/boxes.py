"""Boxes, which are rectangular parts of a tensor, and `Source`, which reads weights a box at a time.

A box is what a Megatron `ShardedTensor` calls its global offset and local shape.
"""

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
        offset = list(self.offset)
        offset[axis] = start
        shape = list(self.shape)
        shape[axis] = length
        return Box(tuple(offset), tuple(shape))

    def slabs(self) -> list["Box"]:
        """Cuts the box into one for each index of its first axis: for stacked experts, one for each expert."""
        return [self.along(0, self.offset[0] + index, 1) for index in range(self.shape[0])]

    def intersection(self, other: "Box") -> "Box | None":
        """Returns None where the boxes don't overlap."""
        starts = tuple(map(max, self.offset, other.offset))
        ends = map(min, self.end, other.end)
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if min(shape) > 0 else None

    def inside(self, outer: "Box") -> tuple[slice, ...]:
        """Returns where this box lies in a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offset, outer.offset, strict=True))
        return tuple(slice(start, start + length) for start, length in zip(starts, self.shape, strict=True))

    def blocks(self, limit: int = BLOCK_ELEMENTS) -> Iterator["Box"]:
        """Cuts along the leading axes into parts of at most `limit` elements, each contiguous within this box."""
        divisible_axes = [axis for axis, length in enumerate(self.shape[:-1]) if length > 1]
        if not divisible_axes or self.size <= limit:
            yield self
            return
        axis = divisible_axes[0]
        row_size = self.size // self.shape[axis]
        rows_per_block = max(1, limit // row_size)
        for start in range(0, self.shape[axis], rows_per_block):
            rows = min(rows_per_block, self.shape[axis] - start)
            yield from self.along(axis, self.offset[axis] + start, rows).blocks(limit)

    def flat_range(self, start: int, stop: int, axis: int = 0) -> Iterator["Box"]:
        """Yields boxes that, in order, hold this box's elements from `start` to `stop`, counted row by row.

        Along `axis`, such a range is the end of one row, some whole rows, and the beginning of another row.
        """
        if start >= stop:
            return
        row_size = math.prod(self.shape[axis + 1 :])
        first_whole_row = (start + row_size - 1) // row_size
        last_row = stop // row_size  # the one that `stop` falls in

        def within_row(row: int, start: int, stop: int) -> Iterator[Box]:
            one_row = self.along(axis, self.offset[axis] + row, 1)
            return one_row.flat_range(start - row * row_size, stop - row * row_size, axis + 1)

        if first_whole_row > last_row:  # The range lies inside one row.
            yield from within_row(last_row, start, stop)
            return
        yield from within_row(first_whole_row - 1, start, first_whole_row * row_size)
        if last_row > first_whole_row:
            yield self.along(axis, self.offset[axis] + first_whole_row, last_row - first_whole_row)
        yield from within_row(last_row, last_row * row_size, stop)


class Source(Protocol):
    """Somewhere that weights come from."""

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        """Fills `out` with a box of one global tensor.

        Args:
            key: The tensor's key in a Megatron checkpoint.
            box: The part to read.
            out: A tensor of the box's shape, on any device and of any dtype.
        """
