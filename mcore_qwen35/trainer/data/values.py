"""A cell's value, whether the file has types or only text."""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from mcore_qwen35.errors import UserError


def is_blank(value: Any) -> bool:
    """A data frame writes a missing value as NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {}, "[]", "{}")


def structured(value: Any) -> Any:
    """Reads a list or an object that was saved as a JSON string. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.strip())
    return value


def as_bool(value: Any) -> bool | None:
    """Returns None unless the value is true or false, or one of those words."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads an object or a list of objects, any of which may be a JSON string."""
    value = structured(value)
    listed = [structured(held) for held in value] if isinstance(value, list) else [value]
    if not all(isinstance(held, dict) for held in listed):
        raise UserError(f"{what} must be a list of objects, or one as JSON; it is {brief(value)}.")
    return listed


def without_nulls(value: Any, kept_under: Collection[str] = ()) -> Any:
    """Removes null fields at any depth, but leaves the fields named in `kept_under` whole."""
    if isinstance(value, dict):
        return {
            name: held if name in kept_under else without_nulls(held, kept_under)
            for name, held in value.items()
            if held is not None
        }
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [without_nulls(held, kept_under) for held in value]
    return value


def texts_in(value: Any) -> Iterator[str]:
    """Yields the strings and numbers at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for held in value:
            yield from texts_in(held)
    elif not is_blank(value):
        yield str(value)


def brief(value: Any) -> str:
    """Returns the value as an error message shows it."""
    return repr(value)[:40]
