"""Builds one of Megatron's config dataclasses from YAML values, checked by name and type."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from mcore_qwen35.compat.versions import VERSION
from mcore_qwen35.errors import UserError, did_you_mean
from mcore_qwen35.model.architecture.values import as_number
from mcore_qwen35.trainer.config.loading import suggest_key
from mcore_qwen35.trainer.config.schema import OptimizerSection

_KINDS = {"megatron": TransformerConfig, "optimizer": OptimizerConfig, "ddp": DistributedDataParallelConfig}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "uint8"}  # as Megatron-LM's flags have it


def unknown_keys(document: Mapping[str, Any]) -> list[str]:
    """Returns a line for each key of these sections that is neither ours nor a field of Megatron's config."""
    lines = []
    for section, kind in _KINDS.items():
        fields = [field.name for field in dataclasses.fields(kind) if field.init]
        ours = OptimizerSection.model_fields if section == "optimizer" else ()
        for key in document[section] if isinstance(document.get(section), dict) else ():
            if key not in fields and key not in ours:
                hint = suggest_key(f"{section}.{key}") or did_you_mean(str(key), fields, f"{section}.")
                lines.append(
                    f"Unknown key {section}.{key}: megatron-core {VERSION}'s {kind.__name__} has no such field.{hint}"
                )
    return lines


def require_known_keys(document: Mapping[str, Any]) -> None:
    if lines := unknown_keys(document):
        raise UserError("\n".join(lines))


def typed_fields(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    require_known_keys({section: values})
    fields, typed = {field.name: field for field in dataclasses.fields(_KINDS[section])}, {}
    for key, value in values.items():
        try:
            typed[key] = _convert(value, fields[key].type)
        except (ValueError, TypeError, KeyError, OverflowError, PydanticUserError):
            raise UserError(f"{section}.{key} is {value!r}, but it must be {_describe(fields[key].type)}.") from None
    return typed


def _options(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) in (typing.Union, types.UnionType) else ()


def _convert(value: Any, annotation: Any) -> Any:
    """YAML has no dtypes or enums, and reads 1e4 as text. One item may stand for a list."""
    kinds = _options(annotation) or (annotation,)
    if isinstance(value, bool) and bool not in kinds:
        raise ValueError(value)
    if torch.dtype in kinds:
        name = str(value).lower().removeprefix("torch.")
        value = getattr(torch, _DTYPES.get(name, name), None) or name
    for kind in kinds:
        if isinstance(kind, enum.EnumType) and str not in kinds:
            value = kind[value]
        elif kind is int:
            value = as_number(value)
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    try:
        return adapter.validate_python(value)
    except ValidationError:
        return adapter.validate_python([value])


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
