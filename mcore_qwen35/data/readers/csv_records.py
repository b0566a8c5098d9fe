"""The rows of a table saved as text."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from mcore_qwen35.data.readers import streams
from mcore_qwen35.data.readers.notes import Notes
from mcore_qwen35.data.readers.streams import Record, lines
from mcore_qwen35.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20


def csv_records(file: TextIO, path: Path, is_header: Callable[[list[str]], bool], notes: Notes) -> Iterator[Record]:
    rest = lines(file, path)
    top = list(islice(rest, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    above, delimiter = _find_header(top, is_header)
    if any(line.strip() for line in top[:above]):
        notes.add("files with a title above the header, which is not read", f"{path}, line {above + 1}")
    csv.field_size_limit(streams.MAX_ROW_CHARACTERS)
    reader = csv.reader(
        chain(top[above:], rest), delimiter=delimiter, strict=True, skipinitialspace=_is_spaced(top[above], delimiter)
    )
    header: list[str] = []
    while True:
        where = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f'{where}: not valid CSV ({error}). Close each quote, and write " in a cell as "".'
            ) from None
        if cells is None:
            return
        if not header:
            header = cells
            named = max(index + 1 for index, name in enumerate(header) if name.strip() or not index)
            names = [name.strip().lower() for name in header if name.strip()]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"{where}: two columns are named {twice[0]}. Rename one.")
        elif any(cell.strip() for cell in cells) and cells != header:
            if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                raise UserError(
                    f"{where}: the row has {len(cells)} cells and the header names {named}. "
                    f"A cell that holds {delimiter!r} or a line break needs quotes."
                )
            # Many files of tab-separated values are written with no quoting at all.
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                notes.add("rows with tabs and line breaks in a cell, as when a stray quote joins rows", where)
            yield where, dict(zip(header[:named], cells, strict=False))


def _is_spaced(header: str, delimiter: str) -> bool:
    """Returns whether it is typed as `a, b`, so that the space after a delimiter is no part of a cell."""
    return f"{delimiter} " in header and header.count(f"{delimiter} ") == header.count(delimiter)


def _find_header(top: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """Returns the lines above the header, such as a title or Excel's `sep=;`, and the delimiter."""
    splits = []
    widths: list[int] = []
    for index, line in enumerate(top):
        if line.strip():
            found = {}
            for delimiter in _DELIMITERS:
                with contextlib.suppress(csv.Error):
                    found[delimiter] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            delimiter = max(found, key=lambda delimiter: len(found[delimiter]), default=",")
            cells = found.get(delimiter, [])
            if is_header(cells) and not _continues_a_table(cells, widths):
                return index, delimiter
            widths.append(len(cells) if all(map(str.strip, cells)) else 0)
            splits.append((index, delimiter))
    return splits[0]


def _continues_a_table(cells: list[str], widths_above: list[int]) -> bool:
    """A title may hold a comma. Two full lines as wide as this one are a table, and so is one above a number."""
    as_wide = widths_above.count(len(cells)) if len(cells) > 1 else 0
    return as_wide + any(cell.strip().isdigit() for cell in cells) > 1
