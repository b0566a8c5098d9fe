"""Finds the number or the choice in a reference answer and in a model's reply.

With its defaults, math-verify 0.9 misjudges 7 of the 23 replies with a numeric answer in our tests, such as "Kylar
needs to pay **$64** for the 16 glasses."
"""

import re
import string
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.values import structured

LETTERS = string.ascii_uppercase
_TAIL_CHARACTERS = 20_000  # Only the end of a reply is searched.

# Such as -$1,200.50, .5, 3e8, 3 \times 10^{8} or 3/4. Its groups are the sign, digits, exponent and divisor.
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z0-9)])(-)\$?)?((?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})(?:\.\d{1,40})?|(?<![A-Za-z0-9.])\.\d{1,40})"
    r"(?:(?:[eE]|\s?\\times\s?10\^\{?)([-+]?\d{1,2})\b\}?|/([1-9]\d{0,39}))?",
    re.ASCII,
)
_UNIT = re.compile(r"[%$.]*(?: +[A-Za-z]{2,}\.?){0,3}\s*")  # after a number: a sign, or up to three words
_OPERATION = re.compile(r"\s*(?:[-+*/=x\N{MULTIPLICATION SIGN}]\s*\$?\d|\\times)")  # after a number in a calculation

# LaTeX: \frac{1}{2} or \frac12, with any whole number before it; \text{...} and its like; and symbols.
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_FRACTION = re.compile(r"(\d{0,9})\\[dt]?frac(?:\{(-?\d{1,40})\}|(\d))(?:\{([1-9]\d{0,39})\}|([1-9]))")
_TYPESET = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\$": "$", "\\%": "%", "\\!": "", "\\,": "", "\\ ": "", "^\\circ": ""}

# Ways to mark an answer: \boxed{...}, GSM8K's last line "#### 18", and "the answer is ...".
_BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)\s*\Z")
# It doesn't match where the words introduce a numbered list.
_ANNOUNCED = re.compile(
    r"""(?:(?:answer|choice|option)["'*]*(?:\s+is\b|\s*[:=])|答案[是为]?)"""
    r"[:\N{FULLWIDTH COLON}*\s]*+(?!1\.\s+\S)([^\n]*)",
    re.IGNORECASE,
)
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")

# A capital letter on its own. "A" and "I" are words where another word follows, unless that begins a reason.
_LETTER = r"(?<![A-Za-z0-9'])(?![AI] (?!is\b|because|since)[a-z])([A-Z])(?![A-Za-z0-9'])"
# Where a choice's letter is looked for, strongest first: in a marked answer, and then in the whole reply.
_IN_A_PHRASE = [re.compile(r"\A\W*([a-z])(?=[).]|\W*\Z)"), re.compile(_LETTER)]
_IN_A_REPLY = [
    re.compile(r"(?:\A|\n)\W*([A-Za-z])\W*\Z"),  # alone on the last line
    re.compile(r"\A[*(]*([A-Z])[*).:]*\n"),  # alone on the first line
    re.compile(_LETTER + r"[*).]*\Z"),  # at the very end
    re.compile(r"\A[*(]*([A-Z])[).:]"),  # at the start, as "B."
    re.compile(r"(?s:.*)(?:\(|\*\*|\n|\b[Oo]ption |\b[Cc]hoice )" + _LETTER),  # the last that is set off
]


def reference(value: Any) -> str | None:
    """Returns a reference answer as a letter, or as a number in lowest terms. None if it is neither."""
    text = _plain(str(value))
    marked = _BOX.findall(text) or _HASHES.findall(text)
    text = marked[-1].strip() if marked else text
    letter = re.fullmatch(r"\(?([A-Ja-j])[).]?", text)
    return letter[1].upper() if letter else _sole_number(text)


def predicted(reply: str, expected: str) -> str | None:
    """Returns the reply's answer: a letter if `expected` is one, else a number. Think blocks are not searched."""
    after_reasoning = reply.rpartition("</think>")[2]
    before_unfinished_reasoning = after_reasoning.partition("<think>")[0]
    text = _plain(before_unfinished_reasoning[-_TAIL_CHARACTERS:])
    last_box = _BOX.findall(text)[-1:]
    announced = _HASHES.findall(text) + _ANNOUNCED.findall(text)[::-1]  # the last first
    if expected in LETTERS:
        return _predicted_letter(text, last_box + announced)
    if last_box:
        return _sole_number(last_box[0].rpartition("=")[2])
    return _predicted_number(text, announced)


def _predicted_letter(text: str, phrases: list[str]) -> str | None:
    searches = [(pattern, phrase) for phrase in phrases for pattern in _IN_A_PHRASE]
    searches += [(pattern, text) for pattern in _IN_A_REPLY]
    for pattern, searched in searches:
        found = pattern.search(searched)
        if found:
            return found[1].upper()
    return None


def _predicted_number(text: str, phrases: list[str]) -> str | None:
    """Reads the first phrase that has a number, or else the last line that has one."""
    for phrase in phrases:
        if not _NUMBER.search(phrase):
            continue
        stripped = phrase.lstrip("$\\( ")
        opening = _NUMBER.match(stripped)
        if opening and not _OPERATION.match(stripped[opening.end() :]):
            return _value(opening)
        return _concluding_number(phrase)
    for line in reversed(text.splitlines()):
        if _NUMBER.search(line):
            return _concluding_number(line)
    return None


def _concluding_number(line: str) -> str:
    """Returns the last number in bold, else the last."""
    bold = [phrase for phrase in _BOLD.findall(line) if _NUMBER.search(phrase)]
    numbers = list(_NUMBER.finditer(bold[-1] if bold else line))
    return _value(numbers[-1])


def _sole_number(text: str) -> str | None:
    """Returns a number that may have a unit, but is no part of an expression."""
    text = text.strip().removeprefix("$")
    number = _NUMBER.match(text)
    if number and _UNIT.fullmatch(text[number.end() :]):
        return _value(number)
    return None


def _plain(text: str) -> str:
    """Turns the LaTeX that numbers are set in into plain text."""

    def fraction(found: re.Match[str]) -> str:
        whole = int(found[1] or 0)
        numerator = int(found[2] or found[3])
        denominator = int(found[4] or found[5])
        return f"{whole * denominator + numerator}/{denominator}"

    text = _FRACTION.sub(fraction, text)
    text = _TEXT_COMMAND.sub(r" \1", text)
    for written, meant in _TYPESET.items():
        text = text.replace(written, meant)
    return text.strip()


def _value(number: re.Match[str]) -> str:
    sign, digits, exponent, divisor = number.groups()
    decimal = f"{sign or ''}{digits.replace(',', '')}e{exponent or 0}"
    return str(Fraction(decimal) / int(divisor or 1))


@dataclass(frozen=True)
class Choices:
    """The choices of a multiple-choice row."""

    texts: list[str]
    labels: list[str]  # the row's own, if it has any. The model is always shown letters.

    @classmethod
    def of(cls, value: Any, where: str) -> "Choices":
        """Reads a list, ARC's `{text: [...], label: [...]}`, or an object by label."""
        written = structured(value)
        if not isinstance(written, dict):
            texts = written
            labels = []
        elif "text" in written:
            texts = written["text"]
            labels = written.get("label", [])
        else:
            texts = list(written.values())
            labels = list(written)
        is_flat = isinstance(texts, list) and not any(isinstance(text, list | dict) for text in texts)
        if not (is_flat and len(texts) <= len(LETTERS) and isinstance(labels, list) and len(labels) in (0, len(texts))):
            raise UserError(f"{where}: the choices must be a list of up to {len(LETTERS)} texts: {repr(value)[:40]}.")
        return cls([str(text).strip() for text in texts], [str(label).strip().upper() for label in labels])

    def __str__(self) -> str:
        listed = "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))
        return f"{listed}\nAnswer with the letter."

    def letter_of(self, answer: Any, where: str) -> str:
        """Finds the answer by label or letter, else by text or by index from 0."""
        count = len(self.texts)
        text = str(answer).strip()
        name = text.upper().strip("().")
        for names in (self.labels, list(LETTERS[:count])):
            if name in names:
                return LETTERS[names.index(name)]
        indices = {index for index in range(count) if text.removesuffix(".0") == str(index)}
        # Only a format with types can tell the index 1 from the text "1".
        if type(answer) is not int and text in self.texts:
            indices.add(self.texts.index(text))
        if len(indices) == 1:
            return LETTERS[indices.pop()]
        problem = "is the index of one choice and the text of another" if indices else f"is none of the {count} choices"
        raise UserError(f"{where}: the answer {repr(answer)[:40]} {problem}. Give its letter.")
