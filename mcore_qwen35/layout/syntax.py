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


def layout_error(text: str, column: int | None, problem: str) -> UserError:
    """Returns an error that shows the layout, with a caret under `column`."""
    start = max(0, (column or 0) - 60)
    shown = re.sub(r"\s", " ", text[start : start + 120])
    caret = "" if column is None else "\n  " + " " * (column - start) + "^"
    return UserError(f"pipeline_model_parallel_layout: {problem}\n  {shown}{caret}")


def expand(text: str) -> list[Symbol]:
    """Expands `x*n` and `(...)*n`. Spaces and commas only separate."""
    too_long = f"it expands past the limit of {MAX_SYMBOLS} layers and boundaries."
    if len(text) > MAX_CHARACTERS:
        raise layout_error(text, None, f"it is longer than the limit of {MAX_CHARACTERS} characters.")
    symbols: list[Symbol] = []
    open_groups: list[tuple[int, int]] = []
    repeatable: int | None = None  # where the part that a `*` would repeat begins
    for match in _TOKEN.finditer(text):
        token, column = match.group(), match.start()
        if token == "(":
            open_groups.append((len(symbols), column))
            repeatable = None
        elif token == ")":
            if not open_groups:
                raise layout_error(text, column, "this ')' closes no '('.")
            repeatable = open_groups.pop()[0]
        elif token[0] == "*":
            digits = token[1:].strip()
            if repeatable is None or not digits:
                raise layout_error(text, column, "'*' stands between a symbol or (group) and a count, as in t*8.")
            if len(digits) > 9 or repeatable + (len(symbols) - repeatable) * int(digits) > MAX_SYMBOLS:
                raise layout_error(text, column, too_long)
            symbols[repeatable:] = symbols[repeatable:] * int(digits)
            repeatable = None
        elif token in NAMES or token == "|":
            repeatable = len(symbols)
            symbols.append(Symbol(token, column))
            if len(symbols) > MAX_SYMBOLS:
                raise layout_error(text, column, too_long)
        else:
            known = ", ".join(f"{letter} ({name})" for letter, name in NAMES.items())
            raise layout_error(text, column, f"unknown symbol {token!r}. The symbols are {known} and | between stages.")
    if open_groups:
        raise layout_error(text, open_groups[-1][1], "this '(' is never closed.")
    return symbols


def from_lists(stages: Sequence[Sequence[str]]) -> str:
    """Returns the string form of Megatron's list form, such as [[embedding, decoder], [mtp, loss]]."""
    letters = {name: letter for letter, name in NAMES.items()}
    written = []
    for number, stage in enumerate(stages):
        where = f"pipeline_model_parallel_layout: stage {number}"
        if not isinstance(stage, list | tuple):
            raise UserError(f"{where} must be a list of {', '.join(letters)}; it is {stage!r}.")
        names = [str(name).strip().lower() for name in stage]
        for name in names:
            if name not in letters:
                raise UserError(
                    f"{where} holds {name!r}, not one of {', '.join(letters)}.{did_you_mean(name, letters)}"
                )
        written.append("".join(letters[name] for name in names))
    return "|".join(written)
