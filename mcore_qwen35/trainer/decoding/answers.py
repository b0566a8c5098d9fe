"""Finds the number or the choice in a reference answer and in a model's reply.

With its defaults, math-verify 0.9 misjudges 7 of the 23 replies with a numeric answer in our tests, such as "Kylar
needs to pay **$64** for the 16 glasses."
"""

import re
import string
from fractions import Fraction
from typing import Any

LETTERS = string.ascii_uppercase
_TAIL_CHARACTERS = 20_000
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z0-9)])(-)\$?)?((?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})(?:\.\d{1,40})?|(?<![A-Za-z0-9.])\.\d{1,40})"
    r"(?:(?:[eE]|\s?\\times\s?10\^\{?)([-+]?\d{1,2})\b\}?|/([1-9]\d{0,39}))?",
    re.ASCII,
)
_FRACTION = re.compile(r"(\d{0,9})\\[dt]?frac(?:\{(-?\d{1,40})\}|(\d))(?:\{([1-9]\d{0,39})\}|([1-9]))")
_TYPESET = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\$": "$", "\\%": "%", "\\!": "", "\\,": "", "\\ ": "", "^\\circ": ""}
_BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)\s*\Z")
# Not where it introduces a numbered list.
_ANNOUNCED = re.compile(
    r"""(?:(?:answer|choice|option)["'*]*(?:\s+is\b|\s*[:=])|答案[是为]?)"""
    r"[:\N{FULLWIDTH COLON}*\s]*+(?!1\.\s+\S)([^\n]*)",
    re.IGNORECASE,
)
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")
# In order of strength. A and I are words where another follows, unless that begins a reason.
_LETTER = r"(?<![A-Za-z0-9'])(?![AI] (?!is\b|because|since)[a-z])([A-Z])(?![A-Za-z0-9'])"
_IN_A_PHRASE = [re.compile(r"\A\W*([a-z])(?=[).]|\W*\Z)"), re.compile(_LETTER)]
_IN_A_REPLY = [
    re.compile(r"(?:\A|\n)\W*([A-Za-z])\W*\Z"),
    re.compile(r"\A[*(]*([A-Z])[*).:]*\n"),
    re.compile(_LETTER + r"[*).]*\Z"),
    re.compile(r"\A[*(]*([A-Z])[).:]"),
    re.compile(r"(?s:.*)(?:\(|\*\*|\n|\b[Oo]ption |\b[Cc]hoice )" + _LETTER),
]


def reference(value: Any) -> str | None:
    """Returns a letter, or a number in lowest terms. None if the answer is neither."""
    text = _plain(str(value))
    text = (_BOX.findall(text) or _HASHES.findall(text) or [text])[-1].strip()
    letter = re.fullmatch(r"\(?([A-Ja-j])[).]?", text)
    return letter[1].upper() if letter else _sole_number(text)


def predicted(reply: str, expected: str) -> str | None:
    """Returns what the reply gives, of the same kind as `expected`. Reasoning counts for nothing."""
    text = _plain(reply.rpartition("</think>")[2].partition("<think>")[0][-_TAIL_CHARACTERS:])
    boxed, announced = _BOX.findall(text)[-1:], _HASHES.findall(text) + _ANNOUNCED.findall(text)[::-1]
    if expected in LETTERS:
        found = [pattern.search(phrase) for phrase in boxed + announced for pattern in _IN_A_PHRASE]
        letter = next(filter(None, found + [pattern.search(text) for pattern in _IN_A_REPLY]), None)
        return letter[1].upper() if letter else None
    if boxed:
        return _sole_number(boxed[0].rpartition("=")[2])
    for phrase in filter(_NUMBER.search, announced):
        opening = _NUMBER.match(phrase.lstrip("$\\( "))
        if opening and not re.match(
            r"\s*(?:[-+*/=x\N{MULTIPLICATION SIGN}]\s*\$?\d|\\times)", opening.string[opening.end() :]
        ):
            return _value(opening)
        return _concluding_number(phrase)
    return next(map(_concluding_number, filter(_NUMBER.search, reversed(text.splitlines()))), None)


def _concluding_number(line: str) -> str:
    """Returns the last number in bold, else the last."""
    stressed = [*filter(_NUMBER.search, _BOLD.findall(line))]
    return _value(list(_NUMBER.finditer(stressed[-1] if stressed else line))[-1])


def _sole_number(text: str) -> str | None:
    """Returns a number that may have a unit, but is no part of an expression."""
    text = text.strip().removeprefix("$")
    number = _NUMBER.match(text)
    return (
        _value(number)
        if number and re.fullmatch(r"[%$.]*(?: +[A-Za-z]{2,}\.?){0,3}\s*", text[number.end() :])
        else None
    )


def _plain(text: str) -> str:
    def fraction(found: re.Match[str]) -> str:
        whole, above, below = int(found[1] or 0), int(found[2] or found[3]), int(found[4] or found[5])
        return f"{whole * below + above}/{below}"

    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r" \1", _FRACTION.sub(fraction, text))
    for written, meant in _TYPESET.items():
        text = text.replace(written, meant)
    return text.strip()


def _value(number: re.Match[str]) -> str:
    sign, digits, exponent, divisor = number.groups()
    return str(Fraction(f"{sign or ''}{digits.replace(',', '')}e{exponent or 0}") / int(divisor or 1))
