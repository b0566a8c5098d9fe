"""Opens text however an editor saved it."""

import codecs
import json
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.errors import UserError

MAX_JSON_BYTES = 256 * 2**20


def open_text(path: Path, what: str) -> TextIO:
    """UTF-8, or UTF-16 or UTF-32 by its byte order mark, with any line ending read as a newline."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
            return path.open(encoding="utf-32")
        return path.open(encoding="utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{what}: {path} does not exist.") from None
    except OSError as error:
        raise UserError(f"{what}: can't read {path}: {error.strerror}.") from None


def not_unicode(path: Path, what: str) -> UserError:
    return UserError(f"{what}: {path} is not UTF-8 text (nor UTF-16 with a byte order mark). Save it as UTF-8.")


def read_text(path: Path, what: str, max_bytes: int) -> str:
    with open_text(path, what) as file:
        try:
            text = file.read(max_bytes + 1)
        except UnicodeError:
            raise not_unicode(path, what) from None
    if len(text) > max_bytes:
        raise UserError(f"{what}: {path} is larger than the limit of {max_bytes // 2**20} MiB.")
    return text


def read_json_object(path: Path, what: str) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, what, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what}: {path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{what}: {path} must hold a JSON object.")
    return value
