"""The rows of a table saved as text."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.readers import streams
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.readers.streams import Record, lines

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20


def csv_records(file: TextIO, path: Path, is_header: Callable[[list[str]], bool], notes: Notes) -> Iterator[Record]:
    """Yields the rows below the header, which is the first line whose cells `is_header` accepts."""
    rest = lines(file, path)
    top = list(islice(rest, _HEADER_WITHIN_LINES))
    if not _has_text(top):
        return
    above, delimiter = _find_header(top, is_header, path)
    if _has_text(top[:above]):
        notes.add("files with a title above the header, which is not read", f"{path}, line {above + 1}")
    csv.field_size_limit(streams.MAX_ROW_CHARACTERS)
    reader = csv.reader(
        chain(top[above:], rest), delimiter=delimiter, strict=True, skipinitialspace=_is_spaced(top[above], delimiter)
    )
    header: list[str] = []
    width = 0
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
            width = _checked_width(header, where)
            continue
        if not _has_text(cells) or cells == header:
            continue
        if len(cells) < width or _has_text(cells[width:]):
            raise UserError(
                f"{where}: the row has {len(cells)} cells and the header names {width}. "
                f"A cell that holds {delimiter!r} or a line break needs quotes."
            )
        # Many files of tab-separated values are written with no quoting at all.
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            notes.add("rows with tabs and line breaks in a cell, as when a stray quote joins rows", where)
        yield where, dict(zip(header[:width], cells, strict=False))


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _checked_width(header: list[str], where: str) -> int:
    """Returns the number of columns up to the last that has a name. It is at least 1."""
    names = [name.strip().lower() for name in header if name.strip()]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{where}: two columns are named {name}. Rename one.")
    return max((number for number, name in enumerate(header, start=1) if name.strip()), default=1)


def _is_spaced(header: str, delimiter: str) -> bool:
    """Returns whether it is typed as `a, b`, so that the space after a delimiter is no part of a cell."""
    return f"{delimiter} " in header and header.count(f"{delimiter} ") == header.count(delimiter)


def _find_header(top: list[str], is_header: Callable[[list[str]], bool], path: Path) -> tuple[int, str]:
    """Returns the number of lines above the header, such as a title or Excel's `sep=;`, and the delimiter."""
    widths: list[int] = []  # of the lines since the last blank one
    doubtful_line = None  # It could be the header, or a row of a table whose header is unknown.
    for index, line in enumerate(top):
        if not line.strip(_DELIMITERS + " \n"):
            widths = []
        if not line.strip():
            continue
        delimiter, cells = _widest_split(line)
        if is_header(cells):
            if not _continues_a_table(cells, widths):
                return index, delimiter
            doubtful_line = doubtful_line or index + 1
        # A spreadsheet pads a title with empty cells, so a line with only one filled cell is no row of a table.
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) >= min(2, len(cells)):
            widths.append(len(cells))

    first = next(index for index, line in enumerate(top) if line.strip())
    delimiter, cells = _widest_split(top[first])
    if doubtful_line:
        raise UserError(
            f"{path}: the first line is no header that is known; this has {', '.join(cells)[:200]}. Name the columns "
            f"under the source's `columns`. Or if line {doubtful_line} is the header, put a blank line above it."
        )
    return first, delimiter


def _widest_split(line: str) -> tuple[str, list[str]]:
    """Returns the delimiter that gives the most cells, and those cells."""
    splits = {}
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            splits[delimiter] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    widest = max(splits, key=lambda delimiter: len(splits[delimiter]), default=",")
    return widest, splits.get(widest, [])


def _continues_a_table(cells: list[str], widths_above: list[int]) -> bool:
    """A title may hold a comma, so it takes two equally wide lines above. One is enough if this line has a number."""
    has_number = any(cell.strip().isdigit() for cell in cells)
    needed = 1 if has_number else 2
    return widths_above.count(len(cells)) >= needed
