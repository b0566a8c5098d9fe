"""Opens a data file as text, compressed or not, however it was saved."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.sources.text_files import NOT_UNICODE, decoded

MAX_ROW_CHARACTERS = 64 * 2**20

Record = tuple[str, dict[str, Any]]  # where a row is, and its columns


def _open(path: Path, errors: str) -> TextIO:
    is_compressed = path.suffix.lower() == ".gz"
    return decoded(gzip.open(path) if is_compressed else path.open("rb"), errors)


@contextlib.contextmanager
def text_stream(path: Path, key: str) -> Iterator[TextIO]:
    """Any line ending is read as a newline. A failure to read, at any point, names the file."""
    try:
        with _open(path, "strict") as file:
            yield file
    except UnicodeError:
        raise UserError(f"{path}, line {_first_undecodable_line(path)}: this is {NOT_UNICODE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{key}: can't read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _first_undecodable_line(path: Path) -> int:
    line = 1
    with contextlib.suppress(OSError, EOFError, zlib.error), _open(path, "replace") as file:
        while block := file.read(2**16):
            bad_places = [block.index(mark) for mark in "\ufffd\0" if mark in block]
            if bad_places:
                return line + block.count("\n", 0, min(bad_places))
            line += block.count("\n")
    return line


def holds_nul(where: str) -> UserError:
    return UserError(f"{where}: it holds a NUL character. Either remove that, or the file is {NOT_UNICODE}")


def check_size(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS // 2**20} Mi characters.")


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yields the file's lines, and refuses one that is too long before it has all been read."""
    bounded_lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(bounded_lines, start=1):
        check_size(len(line), f"{path}, line {number}")
        if "\0" in line:
            raise holds_nul(f"{path}, line {number}")
        # Files that were joined with cat keep their byte order marks.
        yield line.removeprefix("\ufeff")


def checked_text(text: Any, where: str, what: str) -> str:
    """Returns `text`, once it is known to be a valid string of an allowed size. `what` names it in an error."""
    if not isinstance(text, str):
        raise UserError(f"{where}: {what} must be a string; it is {repr(text)[:40]}.")
    check_size(len(text), where)
    try:
        text.encode()
    except UnicodeError:
        raise UserError(f"{where}: {what} holds half of a surrogate pair, which is no character.") from None
    return text
