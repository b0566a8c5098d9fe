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
    rest = lines(file, path)
    top = list(islice(rest, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    above, delimiter = _find_header(top, is_header, path)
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


def _find_header(top: list[str], is_header: Callable[[list[str]], bool], path: Path) -> tuple[int, str]:
    """Returns the lines above the header, such as a title or Excel's `sep=;`, and the delimiter."""
    splits: list[tuple[int, str, list[str]]] = []
    widths: list[int] = []  # of the lines since the last blank one
    doubtful = None
    for index, line in enumerate(top):
        if not line.strip(_DELIMITERS + " \n"):
            widths = []
        if line.strip():
            found = {}
            for delimiter in _DELIMITERS:
                with contextlib.suppress(csv.Error):
                    found[delimiter] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            delimiter = max(found, key=lambda delimiter: len(found[delimiter]), default=",")
            cells = found.get(delimiter, [])
            if is_header(cells):
                if not _continues_a_table(cells, widths):
                    return index, delimiter
                doubtful = doubtful or index + 1
            # A spreadsheet pads a title with empty cells.
            widths += [len(cells)] * (sum(bool(cell.strip()) for cell in cells) >= min(2, len(cells)))
            splits.append((index, delimiter, cells))
    if doubtful:
        raise UserError(
            f"{path}: the first line is no header that is known; this has {', '.join(splits[0][2])[:200]}. Name the "
            f"columns under the source's `columns`. Or if line {doubtful} is the header, put a blank line above it."
        )
    return splits[0][:2]


def _continues_a_table(cells: list[str], widths_above: list[int]) -> bool:
    """A title may hold a comma. Two lines as wide as this one are a table, and so is one above a number."""
    return widths_above.count(len(cells)) + any(cell.strip().isdigit() for cell in cells) > 1
