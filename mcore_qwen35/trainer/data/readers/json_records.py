"""The rows of a JSON file: an object a line, an array of objects, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.readers.streams import Record, lines

MAX_WHOLE_CHARACTERS = 4 * 2**30  # of a file that isn't an object a line, and so is read whole
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{\s*\n)")
_GAP = re.compile(r"[\s\ufeff]*")


def json_records(file: TextIO, path: Path) -> Iterator[Record]:
    spans_lines = _SPANS_LINES.match(file.read(4096))
    file.seek(0)
    for where, row in _whole_file(file, path) if spans_lines else _line_values(file, path):
        if not isinstance(row, dict):
            raise UserError(f"{where}: each row must be one JSON object, and this is {json.dumps(row)[:40]}.")
        yield where, row


def _line_values(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines(file, path), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", str(error))
            raise UserError(f"{where}: not valid JSON ({reason}). Each line must hold one whole object.") from None
        yield where, row


def _whole_file(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > MAX_WHOLE_CHARACTERS:
        raise _too_large(path)
    text = file.read(MAX_WHOLE_CHARACTERS + 1)
    if len(text) > MAX_WHOLE_CHARACTERS:  # It was compressed.
        raise _too_large(path)
    rows = []
    position = _after_gap(text, 0)
    while position < len(text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise UserError(f"{path}{line}: not valid JSON ({getattr(error, 'msg', error)}).") from None
        rows += value if isinstance(value, list) else [value]
        position = _after_gap(text, end)
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} is past the limit of {MAX_WHOLE_CHARACTERS // 2**30} GiB for JSON that is read whole. "
        "Save it with one object a line, which has no limit."
    )
