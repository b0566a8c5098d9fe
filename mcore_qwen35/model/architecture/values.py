"""The kinds of value that a key can have, read as people type them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from mcore_qwen35.errors import YAML_WORDS, SettingError

MAX_RANKS = 2**17
MAX_SEQ_LENGTH = 2**24
MAX_BATCH_SIZE = 2**20


def as_number(value: Any) -> Any:
    """YAML 1.1 reads `1e4` as text, and people quote numbers. It also reads `yes` as a flag, which is no number."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def listed(value: Any) -> Any:
    """`a, b` stands for `[a, b]`."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def numbers(value: Any) -> Any:
    """One whole number stands for a list of it."""
    return [value] if type(value) is int else listed(value)


def one_of(choices: Any, **aliases: str) -> BeforeValidator:
    """Accepts a choice in any case, with - for _, or by another usual name."""

    def fold(text: str) -> str:
        return text.strip().lower().replace("-", "_").removeprefix("torch.")

    known = {fold(choice): choice for choice in get_args(choices)} | aliases
    return BeforeValidator(lambda value: known.get(fold(value), value) if isinstance(value, str) else value)


Count = Annotated[int, BeforeValidator(as_number), Field(ge=0, lt=2**63)]
Positive = Annotated[int, BeforeValidator(as_number), Field(ge=1, lt=2**63)]
Ranks = Annotated[Positive, Field(le=MAX_RANKS)]
BatchSize = Annotated[Positive, Field(le=MAX_BATCH_SIZE)]
Real = Annotated[float, BeforeValidator(as_number), Field(ge=0, allow_inf_nan=False)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class SettingValueError(SettingError, ValueError):
    """For a validator whose message names another setting. pydantic collects only `ValueError`s."""


def problem_of(error: Any, words: Mapping[str, str] = YAML_WORDS) -> str:
    """Returns one of a ValidationError's errors, as the text that follows a key and its value.

    `words` are those in which a `SettingError` is to name settings.
    """
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return cause.worded(words)
    message = str(error["msg"])
    if message.startswith("Input should"):
        return "it must" + message.removeprefix("Input should")
    return message.removeprefix("Value error, ")


def key(default: Any, description: str) -> Any:
    """Declares a key of a `Section`. Its description goes into the configuration reference."""
    return Field(default, description=description)


class Section(BaseModel):
    """A section of a config. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)
