"""Builds one of Megatron's config dataclasses from YAML values, checked by name and type."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping
from typing import Any

import torch

from mcore_qwen35.config.loading import suggest_key
from mcore_qwen35.errors import UserError, did_you_mean
from mcore_qwen35.runtime.device import quietly
from mcore_qwen35.runtime.versions import VERSION

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "uint8"}  # as Megatron-LM's flags have it
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def typed_fields(kind: type, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    typed = {}
    for key, value in values.items():
        if key not in fields:
            hint = suggest_key(f"{section}.{key}") or did_you_mean(key, fields, f"{section}.")
            raise UserError(
                f"Unknown key {section}.{key}: megatron-core {VERSION}'s {kind.__name__} has no such field.{hint}"
            )
        try:
            typed[key] = _convert(value, fields[key].type)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise UserError(f"{section}.{key} is {value!r}, but it must be {_describe(fields[key].type)}.") from None
    return typed


def construct(kind: type, section: str, values: Mapping[str, Any]) -> Any:
    """Megatron checks a config as it is made, and with exceptions of every kind."""
    try:
        with quietly():
            return kind(**values)
    except (AssertionError, ValueError, TypeError, RuntimeError, ImportError) as error:
        reason = " ".join(str(error).split()) or "it gives no reason"
        raise UserError(f"megatron-core {VERSION} refuses the `{section}:` settings: {reason}") from None


def _options(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) in (typing.Union, types.UnionType) else ()


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if options := _options(annotation):
        for option in options:
            try:
                return _convert(value, option)
            except (ValueError, TypeError, KeyError):
                continue
    elif origin is typing.Literal:
        if value in arguments:
            return value
    elif origin in (list, tuple):
        return origin(_convert(item, arguments[0]) for item in (value if isinstance(value, list) else [value]))
    elif annotation is bool:
        return _FLAGS[str(value).lower()]
    elif annotation in (int, float) and not isinstance(value, bool):
        number = float(value)
        if number - number == 0 and (annotation is float or number.is_integer()):
            return annotation(number)
    elif annotation is torch.dtype:
        name = str(value).lower().removeprefix("torch.")
        if isinstance(dtype := getattr(torch, _DTYPES.get(name, name), None), torch.dtype):
            return dtype
    elif isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return annotation[value]
    elif (annotation is str and isinstance(value, str)) or (dict in (origin, annotation) and isinstance(value, dict)):
        return value
    raise ValueError(value)


def _describe(annotation: Any) -> str:
    if options := _options(annotation):
        return " or ".join(_describe(option) for option in options if option is not type(None))
    if typing.get_origin(annotation) is typing.Literal:
        return "one of " + ", ".join(map(str, typing.get_args(annotation)))
    if typing.get_origin(annotation) in (list, tuple):
        return f"a list, each {_describe(typing.get_args(annotation)[0])}"
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return "one of " + ", ".join(annotation.__members__)
    plain = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        torch.dtype: "a dtype such as bf16",
    }
    return plain.get(annotation, "a Python object, which YAML can't give")
