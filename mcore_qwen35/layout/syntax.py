"""Megatron's two ways to write a layout, expanded to one symbol for each layer and boundary."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mcore_qwen35.errors import UserError, did_you_mean

NAMES = {"E": "embedding", "t": "decoder", "m": "mtp", "L": "loss"}
MAX_SYMBOLS = 4096
MAX_CHARACTERS = 65536

_TOKEN = re.compile(r"\*\s*[0-9]*|[^\s,]")


class Symbol(NamedTuple):
    """One of `EtmL|`, and the column of the written layout that it came from."""

    letter: str
    column: int


class _OpenGroup(NamedTuple):
    """A `(` that is not closed yet."""

    first_symbol: int
    column: int


def excerpt(text: str, column: int | None) -> str:
    """Returns the part of a written layout around `column`, indented, with a caret under that column."""
    start = max(0, (column or 0) - 60)
    shown = re.sub(r"\s", " ", text[start : start + 120])
    if column is None:
        return f"  {shown}"
    margin = " " * (column - start)
    return f"  {shown}\n  {margin}^"


def _syntax_error(text: str, column: int | None, problem: str) -> UserError:
    return UserError(f"pipeline_model_parallel_layout: {problem}\n{excerpt(text, column)}")


def expand(text: str) -> list[Symbol]:
    """Expands `x*n` and `(...)*n`. Spaces and commas only separate."""
    too_long = f"it expands past the limit of {MAX_SYMBOLS} layers and boundaries."
    if len(text) > MAX_CHARACTERS:
        raise _syntax_error(text, None, f"it is longer than the limit of {MAX_CHARACTERS} characters.")
    symbols: list[Symbol] = []
    open_groups: list[_OpenGroup] = []
    repeat_from: int | None = None  # the first of the symbols that a `*` would repeat
    for match in _TOKEN.finditer(text):
        token = match.group()
        column = match.start()
        if token == "(":
            open_groups.append(_OpenGroup(len(symbols), column))
            repeat_from = None
        elif token == ")":
            if not open_groups:
                raise _syntax_error(text, column, "this ')' closes no '('.")
            repeat_from = open_groups.pop().first_symbol
        elif token.startswith("*"):
            digits = token[1:].strip()
            if repeat_from is None or not digits:
                raise _syntax_error(text, column, "'*' stands between a symbol or (group) and a count, as in t*8.")
            repeated = symbols[repeat_from:]
            if len(digits) > 9 or repeat_from + len(repeated) * int(digits) > MAX_SYMBOLS:
                raise _syntax_error(text, column, too_long)
            symbols[repeat_from:] = repeated * int(digits)
            repeat_from = None
        elif token in NAMES or token == "|":
            repeat_from = len(symbols)
            symbols.append(Symbol(token, column))
            if len(symbols) > MAX_SYMBOLS:
                raise _syntax_error(text, column, too_long)
        else:
            known = ", ".join(f"{letter} ({name})" for letter, name in NAMES.items())
            problem = f"unknown symbol {token!r}. The symbols are {known} and | between stages."
            raise _syntax_error(text, column, problem)
    if open_groups:
        raise _syntax_error(text, open_groups[-1].column, "this '(' is never closed.")
    return symbols


def from_lists(stages: Sequence[Sequence[str]]) -> str:
    """Returns the string form of Megatron's list form, such as [[embedding, decoder], [mtp, loss]]."""
    letters = {name: letter for letter, name in NAMES.items()}
    choices = ", ".join(letters)
    written = []
    for number, stage in enumerate(stages):
        where = f"pipeline_model_parallel_layout: stage {number}"
        if not isinstance(stage, list | tuple):
            raise UserError(f"{where} must be a list of {choices}; it is {stage!r}.")
        names = [str(name).strip().lower() for name in stage]
        for name in names:
            if name not in letters:
                raise UserError(f"{where} holds {name!r}, not one of {choices}.{did_you_mean(name, letters)}")
        written.append("".join(letters[name] for name in names))
    return "|".join(written)
