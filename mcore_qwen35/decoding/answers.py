"""Finds the number or the choice in a reference answer and in a model's reply, and compares them."""

import re
import string
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

LETTERS = string.ascii_uppercase
_TAIL_CHARACTERS = 20_000
_NUMBER = re.compile(
    r"(?:(?<![\w)])(-)\$?)?((?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})(?:\.\d{1,40})?|(?<![\w.])\.\d{1,40})"
    r"(?:[eE]([-+]?\d{1,2})\b|/([1-9]\d{0,39}))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# The strongest sign of a final answer first.
_MARKS = [
    re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)\s*\Z"),
    re.compile(r"""answer["'*]*(?:\s+is\b|\s*[:=])[:*\s]*([^\n]*)""", re.IGNORECASE),
]
_LEADING_LETTER = re.compile(
    r"""[\s*$"'(\[{]*(?:(?i:option|choice)[\s*(]+)?(?:([A-Z])(?!['\w])|([a-z])(?=[).]|\s*\Z))"""
)
_MARKED_LETTER = re.compile(r"(?:\(|\*\*)([A-Z])(?:\)|\*\*|\.)|\b(?i:option|choice) ([A-Z])\b")


def reference(value: Any, choices: Sequence[str] = ()) -> str | None:
    """A letter, or a number in lowest terms. None if the answer is neither."""
    text = _plain(str(value))
    if choices:
        # An integer is an index from 0, as in MMLU, even where the choices are numbers themselves.
        if type(value) is not int and text in choices and text not in LETTERS[: len(choices)]:
            return LETTERS[choices.index(text)]
        if text.isascii() and text.isdigit():
            return LETTERS[int(text)] if len(text) < 3 and int(text) < len(choices) else None
    text = next(iter(_marked(text, _MARKS[:2])), text).strip()
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        return letter[1].upper() if letter[1].upper() in LETTERS[: len(choices) or 10] else None
    number = _NUMBER.fullmatch(text.removeprefix("$").rstrip("%$. "))
    return _value(number) if number and not choices else None


def predicted(reply: str, expected: str) -> str | None:
    """What the reply gives, of the same kind as `expected`. Reasoning counts for nothing."""
    text = _plain(reply.rpartition("</think>")[2].partition("<think>")[0][-_TAIL_CHARACTERS:])
    if expected in LETTERS:
        leading = (_LEADING_LETTER.match(part) for part in _marked(text, _MARKS))
        alone = re.fullmatch(r"\W*([A-Za-z])\W*", text) or re.match(r"([A-Z])[).:]", text)
        found = next(filter(None, [*leading, alone, *reversed(list(_MARKED_LETTER.finditer(text)))]), None)
        return found[found.lastindex or 0].upper() if found else None
    # In `3 + 4 = 7`, the answer is what follows the equals sign.
    first = (_NUMBER.search(part.rpartition("=")[2]) for part in _marked(text, _MARKS))
    found = next(filter(None, [*first, *reversed(list(_NUMBER.finditer(text)))]), None)
    return _value(found) if found else None


def _marked(text: str, marks: Sequence[re.Pattern[str]]) -> list[str]:
    return [found for mark in marks for found in reversed(mark.findall(text))]


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", _FRACTION.sub(r"\1/\2", text))
    for written, meant in (("\N{MINUS SIGN}", "-"), ("{,}", ","), ("\\$", "$"), ("\\%", "%"), ("\\!", ""), ("\\,", "")):
        text = text.replace(written, meant)
    return text.strip()


def _value(number: re.Match[str]) -> str:
    sign, digits, exponent, divisor = number.groups()
    return str(Fraction(f"{sign or ''}{digits.replace(',', '')}e{exponent or 0}") / int(divisor or 1))
