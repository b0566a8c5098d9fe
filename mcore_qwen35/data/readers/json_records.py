"""The rows of a JSON file: an object a line, an array of objects, or objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.data.readers.streams import Record, check_size, holds_nul, lines
from mcore_qwen35.errors import UserError

_BLOCK_CHARACTERS = 2**18
_GAP = re.compile(r"[\s\ufeff]*")
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{\s*\n)")


def json_records(file: TextIO, path: Path, a_row_a_line: bool) -> Iterator[Record]:
    spans_lines = not a_row_a_line or _SPANS_LINES.match(file.read(4096))
    file.seek(0)
    for where, row in _Values(file, path) if spans_lines else _line_values(file, path):
        if not isinstance(row, dict):
            raise UserError(f"{where}: each row must be one JSON object, and this is {json.dumps(row)[:40]}.")
        yield where, row


def _line_values(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines(file, path), start=1):
        if line := line.strip():
            where = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", str(error))
                raise UserError(f"{where}: not valid JSON ({reason}). Each line must hold one whole object.") from None
            yield where, row


class _Values:
    """Holds one row at a time, and knows its line, which the streaming JSON libraries don't tell."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path, self.text, self.at, self.line = file, path, "", 0, 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self._value()
                if (after := self._peek()) == ",":
                    self.at += 1
                elif after != "]":
                    raise UserError(f"{self._where()}: not valid JSON (a row must be followed by ',' or ']').")
            self.at += 1

    def _where(self, ahead: int = 0) -> str:
        line = self.line + self.text.count("\n", self.at, ahead)
        return f"{self.path}, line {line}"

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def _read_more(self) -> bool:
        more = self.file.read(max(_BLOCK_CHARACTERS, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        if "\0" in more:
            raise holds_nul(self._where(self.text.index("\0")))
        return bool(more)

    def _peek(self) -> str:
        """Returns the next character that is not white space; empty at the end of the file."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> tuple[str, Any]:
        where = self._where()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault with a line's end after it is not the block's doing.
                place, may_be_cut = self._where(error.pos), self.text.find("\n", error.pos + 1) < 0
                if may_be_cut and (error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16):
                    check_size(len(self.text) - self.at, where)
                    if self._read_more():
                        continue
                raise UserError(f"{place}: not valid JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: not valid JSON ({error}).") from None
            check_size(end - self.at, where)
            self._advance(end)
            return where, value
