"""Reads what a row, a message or a part says about being supervised."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.dialects import WEIGHTS, Fields, fold
from mcore_qwen35.trainer.data.values import as_bool, as_objects, brief

MAX_WEIGHT = 1000
_LIKE_A_MASK = re.compile(
    r"(?<![a-z])((loss)?(mask(s|ed)?|weights?)|loss(es)?|(train|learn)(ing|able|ed)?|supervised?)(?![a-z]|_id$)"
)
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Passage:
    """Text, in pieces that each have a loss weight. The weight 0 marks context."""

    pieces: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, text: str, weight: float) -> "Passage":
        return cls(((text, weight),)) if text else cls()

    @property
    def text(self) -> str:
        return "".join([text for text, _ in self.pieces])

    @property
    def weights(self) -> list[float]:
        return [weight for _, weight in self.pieces]

    def __add__(self, other: "Passage") -> "Passage":
        return Passage(self.pieces + other.pieces)

    def between(self, start: int, end: int | None = None) -> "Passage":
        """Returns the characters from `start` up to `end`."""
        kept = []
        offset = 0
        for text, weight in self.pieces:
            stop = None if end is None else max(end - offset, 0)
            inside = text[max(start - offset, 0) : stop]
            if inside:
                kept.append((inside, weight))
            offset += len(text)
        return Passage(tuple(kept))

    def stripped(self) -> "Passage":
        text = self.text
        return self.between(len(text) - len(text.lstrip()), len(text.rstrip()))

    def replaced(self, old: str, new: str) -> "Passage":
        return Passage(tuple((text.replace(old, new), weight) for text, weight in self.pieces))

    def scaled(self, factor: float) -> "Passage":
        return Passage(tuple((text, weight * factor) for text, weight in self.pieces))


def weight_of(flags: dict[str, Any], where: str) -> float:
    """Returns the factor that switches and weights put on a loss. It is 1 where there are none."""
    factors = {_factor(name, value, where) for name, value in flags.items()}
    if len(factors - {0, 1}) > 1:
        raise UserError(f"{where} has two different weights. Keep one.")
    return math.prod(factors)


def _factor(name: str, value: Any, where: str) -> float:
    word = as_bool(value)
    try:
        number = float(value if word is None else word)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if fold(name) in WEIGHTS:
        if not 0 <= number <= MAX_WEIGHT:
            raise UserError(f"{where}: `{name}` must be a number from 0 to {MAX_WEIGHT}; it is {brief(value)}.")
        return number
    if number not in (0, 1):
        raise UserError(f"{where}: `{name}` must be true or false, or 1 or 0; it is {brief(value)}.")
    return 1 - number if fold(name) == "masked" else number


def looks_like_a_mask(name: str) -> bool:
    return bool(_LIKE_A_MASK.search(fold(_WORD_START.sub("_", name))))


def refuse_unknown_masks(names: Iterable[str], where: str) -> None:
    for name in names:
        if looks_like_a_mask(name):
            raise UserError(
                f"{where}: `{name[:40]}` looks like a mask or a weight, and isn't one that is read here. "
                "Write `loss: false` on what is context only, or rename the field."
            )


def marked_by_spans(passage: Passage, spans: Any, where: str) -> Passage:
    """Applies Axolotl's `train_detail`. A span holds its end, and text outside every span is context."""
    length = len(passage.text)
    factors = [0.0] * length
    for span in as_objects(spans, f"{where}: `train_detail`"):
        fields = Fields("part", span, where)
        begin = span.get("begin_offset")
        end = span.get("end_offset")
        if not (isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end <= length):
            raise UserError(
                f"{where}: each span of `train_detail` needs a begin_offset and an end_offset within the content's "
                f"{length} characters; one is {repr(span)[:60]}."
            )
        refuse_unknown_masks(fields.unknown, where)
        stop = min(end + 1, length)
        factors[begin:stop] = [weight_of(fields.all("flag"), where)] * (stop - begin)
    marked = Passage()
    start = 0
    for stop in range(1, length + 1):
        if stop == length or factors[stop] != factors[start]:
            marked += passage.between(start, stop).scaled(factors[start])
            start = stop
    return marked
