"""Which row of which file each of a cache's documents came from."""

import re
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

ROWS = "rows.bin"  # for each document, the number of its file and its line or row there
_NUMBERED = re.compile(r"(.* )([0-9]+)", re.DOTALL)


def write_row(file: BinaryIO, where: str, files: dict[str, int]) -> None:
    """Appends a document's entry to `ROWS`.

    Args:
        file: `ROWS`, open for writing.
        where: The row's place, such as `a.jsonl, line 7`.
        files: Numbers each distinct beginning of a place, such as `a.jsonl, line `. A new one is added to it.
    """
    numbered = _NUMBERED.fullmatch(where)
    beginning = numbered[1] if numbered else where
    row_number = int(numbered[2]) if numbered else -1
    file_number = files.setdefault(beginning, len(files))
    file.write(np.array([file_number, row_number], np.int64).tobytes())


@dataclass(frozen=True)
class Provenance:
    source: str
    bounds: np.ndarray  # of the whole source, before any split
    files: list[str]
    rows: np.ndarray | None = None  # A .bin has none, nor has a cache that an earlier release made.

    def first_of_row(self, document: int) -> int:
        """Returns the first document that came from the same row as this one."""
        if self.rows is None or document >= len(self.rows):
            return document
        while document > 0 and (self.rows[document - 1] == self.rows[document]).all():
            document -= 1
        return document

    def name(self, start: int, length: int) -> str:
        """Names the row that these tokens are from."""
        document = int(self.bounds.searchsorted(start, side="right")) - 1
        if self.rows is None:
            return f"{self.source}, document {document + 1}"
        file, number = self.rows[document].tolist()
        if number >= 0:
            return f"{self.files[file]}{number}"
        first = start - int(self.bounds[document])  # A text file has no rows.
        return f"{self.files[file]}, tokens {first:,} to {first + length:,}"
