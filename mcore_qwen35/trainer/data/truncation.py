"""What becomes of rows that are longer than a sequence."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.token_rows import IGNORE, Tokens

MOST_CUT = 0.05  # the share of the supervised tokens that truncation may cost by default
_STEP = 64  # A length that we suggest is a multiple of this.


@dataclass
class Overflow:
    """Counts the supervised tokens that lie past `seq_length`."""

    supervised: int = 0  # in all
    cut: Counter[int] = field(default_factory=Counter)  # by the first multiple of `_STEP` that would hold them

    def count(self, row: Tokens, limit: int) -> None:
        targets = np.flatnonzero(row.labels[1:] != IGNORE) + 1
        self.supervised += len(targets)
        if len(row.ids) > limit:
            self.cut.update(((targets[targets >= limit] // _STEP + 1) * _STEP).tolist())

    def count_untokenised(self, supervised: int, length: int) -> None:
        """Adds the estimated end of a very long row, of which only the beginning is tokenised."""
        self.supervised += supervised
        if supervised:
            self.cut[(length // _STEP + 1) * _STEP] += supervised

    def extend(self, later: "Overflow") -> None:
        self.supervised += later.supervised
        self.cut.update(later.cut)

    def refuse_if_large(self, source: object, seq_length: int) -> None:
        allowed = MOST_CUT * self.supervised
        still_cut = self.cut.total()
        if still_cut <= allowed:
            return
        for enough in sorted(self.cut):
            still_cut -= self.cut[enough]
            if still_cut <= allowed:
                break
        raise UserError(
            f"{source}: data.seq_length ({seq_length}) would cut {self.cut.total() / self.supervised:.1%} of the "
            f"supervised tokens, so those answers would never end. A length of {enough} would do, and "
            f"{max(self.cut)} holds every answer. Or set data.too_long to drop or truncate."
        )


def too_long(where: str, size: str, data: DataSection, hint: str = "") -> UserError:
    return UserError(
        f"{where}: {size} are more than data.seq_length ({data.seq_length}). "
        f"Raise that, or set data.too_long to truncate or drop{hint}."
    )


def fitted(
    rows: Iterable[Tokens], data: DataSection, notes: Notes, overflow: Overflow, keep_unsupervised: bool
) -> Iterator[Tokens]:
    """Yields the rows that `data.too_long` leaves, none longer than a sequence."""
    for row in rows:
        # An image is never cut.
        limit = min([data.seq_length, *(image.start for image in row.images if image.end > data.seq_length)])
        overflow.count(row, limit)
        if len(row.ids) > data.seq_length:
            hint = " (data.image_max_pixels makes images shorter)" if row.images else ""
            if data.too_long == "error":
                raise too_long(row.where, f"{len(row.ids)} tokens", data, hint)
            fate = "dropped" if data.too_long == "drop" else "truncated"
            notes.add(f"rows past {data.seq_length} tokens {fate}{hint}", row.where)
            if data.too_long == "drop":
                continue
        if len(row.ids) and (row.labels[1:limit] == IGNORE).all():
            notes.add(f"rows with nothing supervised{'' if keep_unsupervised else ' dropped'}", row.where)
            if not keep_unsupervised:
                continue
        images = tuple(image for image in row.images if image.end <= limit)
        yield replace(row.select(slice(limit)), files=(), images=images)
