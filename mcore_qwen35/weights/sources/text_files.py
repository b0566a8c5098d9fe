"""Reads text and JSON files in any Unicode encoding, with errors that name the setting at fault."""

import io
import json
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.errors import SettingError, UserError

MAX_JSON_BYTES = 256 * 2**20
NOT_UNICODE = "not UTF-8 text (nor UTF-16 with a byte order mark). Save it as UTF-8."


class _Unreadable(Exception):
    """Says what is wrong with a file. The caller adds which setting named the file."""


def decoded(raw: Any, errors: str = "strict") -> TextIO:
    """Reads a binary file as UTF-8, or as UTF-16 or UTF-32 by its byte order mark. Any line ending is a newline."""
    encoding = json.detect_encoding(raw.peek(4)[:4])
    if encoding.endswith(("-le", "-be")):  # There is no mark, and json guessed a byte order from where the zeros are.
        encoding = "utf-8"
    return io.TextIOWrapper(raw, encoding, errors)


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """Returns a file's text. `what` begins any error's message: the setting that named the file, or its purpose."""
    try:
        return _read_text(path, max_bytes)
    except _Unreadable as problem:
        raise UserError(f"{what}: {problem}") from None


def read_json_object(path: Path, what: str) -> dict[str, Any]:
    """Returns the JSON object in a file. `what` is as for `read_text`."""
    try:
        return _read_json_object(path)
    except _Unreadable as problem:
        raise UserError(f"{what}: {problem}") from None


def read_model_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in one of a model's files. An error blames the model's path."""
    try:
        return _read_json_object(path)
    except _Unreadable as problem:
        raise SettingError("{model_path}: {problem}", problem=str(problem)) from None


def _read_text(path: Path, max_bytes: int) -> str:
    try:
        with decoded(path.open("rb")) as file:
            text = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise _Unreadable(f"{path} does not exist.") from None
    except OSError as error:
        raise _Unreadable(f"can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise _Unreadable(f"{path} is {NOT_UNICODE}") from None
    if len(text) > max_bytes:
        raise _Unreadable(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
    return text


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(_read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise _Unreadable(f"{path} must hold a JSON object.")
    return value
