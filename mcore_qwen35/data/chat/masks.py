"""Reads what a message says about being learnt, as each trainer's format writes it."""

import math
import re
from collections.abc import Iterable
from typing import Any

from mcore_qwen35.data.readers.columns import fold, structured
from mcore_qwen35.errors import UserError

_SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "masked")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
FLAGS = (*_SWITCHES, *_WEIGHTS)
MAX_WEIGHT = 1000
DETAILS = ("train_detail", "training_detail")
_WORDS = {"true": 1, "false": 0}
_LIKE_A_MASK = re.compile(
    r"(?<![a-z])((loss)?(mask(s|ed)?|weights?)|loss(es)?|(train|learn)(ing|able|ed)?|supervised?)(?![a-z]|_id$)"
)
# It stands for each character that isn't learnt, in a copy of the text that goes through the template too.
SKIPPED = "\ue000"
_ACTED_ON = re.compile(r"^\s+|\s+$|\s*</?think>\s*|<\|\w+\|>")  # by templates, and so left as they are


def weight_of(fields: dict[str, Any], where: str) -> float:
    """Returns the factor on a message's losses, which is 0 for context."""
    factors = set()
    for name in (name for name in FLAGS if fields.get(name) is not None):
        try:
            value = float(_WORDS.get(written := fold(str(fields[name])), written))
        except ValueError:
            value = math.nan
        if not (0 <= value <= MAX_WEIGHT if name in _WEIGHTS else value in (0, 1)):
            allowed = f"a number from 0 to {MAX_WEIGHT}" if name in _WEIGHTS else "true or false, or 1 or 0"
            raise UserError(f"{where}: `{name}` must be {allowed}; it is {repr(fields[name])[:40]}.")
        factors.add(1 - value if name == "masked" else value)
    if len(factors - {0, 1}) > 1:
        raise UserError(f"{where} has two different weights. Keep one.")
    return math.prod(factors)


def is_learnt(fields: dict[str, Any], where: str) -> bool:
    """`fields` are those of a part or a span of a message."""
    if (weight := weight_of(fields, where)) not in (0, 1):
        raise UserError(
            f"{where}: a part of a reply is learnt or not, and this one weighs {weight}. Weigh the message."
        )
    return bool(weight)


def looks_like_a_mask(name: str) -> bool:
    return bool(_LIKE_A_MASK.search(fold(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))))


def refuse_unknown_masks(names: Iterable[str], where: str) -> None:
    for name in names:
        if looks_like_a_mask(name):
            raise UserError(
                f"{where}: `{name[:40]}` looks like a mask or a weight, and isn't one that is read here. "
                "Write `loss: false` on what is context only, or rename the field."
            )


def marked_by_details(details: Any, length: int, where: str) -> list[bool]:
    """Returns whether each character is learnt. As in Axolotl, a span holds its end, and unlisted text is context."""
    learnt, spans = [False] * length, structured(details)
    for span in spans if isinstance(spans, list) else [spans]:
        begin, end = (span.get(f"{name}_offset") if isinstance(span, dict) else None for name in ("begin", "end"))
        if not (isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end <= length):
            raise UserError(
                f"{where}: each span of `train_detail` needs a begin_offset and an end_offset within the content's "
                f"{length} characters; one is {repr(span)[:60]}."
            )
        refuse_unknown_masks((name for name in span if name not in FLAGS), where)
        learnt[begin : end + 1] = [is_learnt(span, where)] * (min(end + 1, length) - begin)
    return learnt


def shadow_of(text: str, learnt: list[bool]) -> str:
    """Returns a text of the same length, with `SKIPPED` for what isn't learnt."""
    characters = [character if kept else SKIPPED for character, kept in zip(text, learnt, strict=True)]
    for match in _ACTED_ON.finditer(text):
        characters[match.start() : match.end()] = match[0]
    return "".join(characters)


def learnt_spans(shadow: str, start: int, end: int) -> list[tuple[int, int]]:
    """Cuts what is skipped out of a rendered reply. A think block with nothing to learn goes with its tags."""
    skipped = re.compile(rf"<think>\s*{SKIPPED}*\s*</think>\s*|{SKIPPED}+").finditer(shadow, start, end)
    edges = [start, *(edge for match in skipped for edge in match.span()), end]
    return [(first, last) for first, last in zip(edges[::2], edges[1::2], strict=True) if first < last]
