"""Opens text however an editor saved it."""

import io
import json
from pathlib import Path
from typing import Any, TextIO

from mcore_qwen35.errors import UserError

MAX_JSON_BYTES = 256 * 2**20
NOT_UNICODE = "not UTF-8 text (nor UTF-16 with a byte order mark). Save it as UTF-8."


def decoded(raw: Any, errors: str = "strict") -> TextIO:
    """Reads a binary file as UTF-8, or as UTF-16 or UTF-32 by its byte order mark. Any line ending is a newline."""
    # Without a mark, this would guess at a byte order from where the zeros are.
    encoding = json.detect_encoding(raw.peek(4)[:4])
    return io.TextIOWrapper(raw, "utf-8" if encoding.endswith(("-le", "-be")) else encoding, errors)


def read_text(path: Path, what: str, max_bytes: int) -> str:
    try:
        with decoded(path.open("rb")) as file:
            text = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise UserError(f"{what}: {path} does not exist.") from None
    except OSError as error:
        raise UserError(f"{what}: can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{what}: {path} is {NOT_UNICODE}") from None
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
