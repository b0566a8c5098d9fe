"""Tools' schemas and calls, in the form that a server hands to the chat template."""

from dataclasses import dataclass, field, replace
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import refuse_unknown_masks, weight_of
from mcore_qwen35.trainer.data.dialects import Fields, meaning_of, only_value
from mcore_qwen35.trainer.data.values import as_objects, brief, is_blank, is_empty, structured, without_nulls

Schema = dict[str, Any]
_INTEGER_TYPES = {"integer", "int"}
_FLOAT_TYPES = {"number", "float"}
_VALUES_IN_A_SCHEMA = ("default", "enum", "minimum", "maximum")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    weight: float
    extra: dict[str, Any] = field(default_factory=dict)  # such as its id, which a template may read

    def for_template(self) -> dict[str, Any]:
        return {**self.extra, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def read_calls(value: Any, weight: float, where: str) -> list[Call]:
    """`weight` is that of the message which holds the calls."""
    return [_call(written, weight, where) for written in as_objects(value, f"{where}: its tool calls")]


def _call(written: dict[str, Any], weight: float, where: str) -> Call:
    outer = Fields("call", written, where)
    function = structured(outer.one("function"))
    inner = Fields("call", function if isinstance(function, dict) else {}, where)
    name = inner.one("name") or outer.one("name")
    if not isinstance(name, str):
        raise UserError(f"{where} has a tool call with no `name`.")
    spelt = outer.all("arguments") | {f"function.{key}": value for key, value in inner.all("arguments").items()}
    arguments = structured(only_value(spelt, where))
    if not (isinstance(arguments, dict) or is_blank(arguments)):
        raise UserError(f"{where}: the arguments of {name} are no JSON object: {brief(arguments)}.")
    unknown = {key: value for key, value in (outer.unknown | inner.unknown).items() if not is_empty(value)}
    refuse_unknown_masks(unknown, where)
    if unknown and is_empty(arguments):
        raise UserError(f"{where}: the call of {name} has `{min(unknown)[:40]}` and no `arguments`. Rename that field.")
    own_weight = weight_of(outer.all("flag") | inner.all("flag"), where)
    return Call(name, {} if is_blank(arguments) else arguments, weight * own_weight, outer.all("id") | unknown)


def read_tools(value: Any, where: str) -> list[Schema]:
    return [_tool(written) for written in as_objects(value, f"{where}: `tools`")]


def _tool(written: Schema) -> Schema:
    """Returns the tool as OpenAI's API has it."""
    function = structured(written.get("function"))
    if isinstance(function, dict):
        return written | {"function": _function(function)}
    # A provider's own tool, such as web search, has another type and no schema.
    if "name" not in written or written.get("type") not in (None, "function", "custom"):
        return written
    bare = {name: value for name, value in written.items() if meaning_of("tool", name) != "transport"}
    return {"type": "function", "function": _function(bare)}


def _function(written: Schema) -> Schema:
    function = {}
    for name, value in written.items():
        if meaning_of("tool", name) != "parameters":
            function[name] = value
        elif function.get("parameters") is None:
            function["parameters"] = structured(value)
    return function


def without_arrows_changes(tool: Schema) -> Schema:
    """Undoes what Arrow does to a column of schemas: it pads each with the others' fields, and widens integers."""
    function = tool.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("parameters"), dict)):
        return tool
    # `default: null` may be meant. A property whose schema is null can only be padding.
    if any(schema is None for schema in _properties(function["parameters"]).values()):
        tool = without_nulls(tool)
        function = tool["function"]
    return tool | {"function": function | {"parameters": _with_integers(function["parameters"])}}


def _with_integers(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_integers(held) for held in schema]
    if not isinstance(schema, dict):
        return schema
    is_integer = _is_integer([schema])
    return {
        name: _narrowed(held) if is_integer and name in _VALUES_IN_A_SCHEMA else _with_integers(held)
        for name, held in schema.items()
    }


def _narrowed(value: Any) -> Any:
    if isinstance(value, list):
        return [_narrowed(held) for held in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def conformed(call: Call, tools: list[Schema], keeps_allowed_nulls: bool) -> Call:
    """Undoes what Arrow does to a column of arguments, as far as the tool's schema shows it."""
    functions = (tool.get("function") for tool in tools)
    own = next((held for held in functions if isinstance(held, dict) and held.get("name") == call.name), {})
    root: Schema = own["parameters"] if isinstance(own.get("parameters"), dict) else {}

    def conform(value: Any, schemas: list[Schema]) -> Any:
        if isinstance(value, list):
            items = _alternatives([schema.get("items") for schema in schemas], root)
            return [conform(held, items) for held in value]
        if not isinstance(value, dict):
            return _narrowed(value) if _is_integer(schemas) else value
        is_free_form = bool(schemas) and not any(_properties(schema) for schema in schemas)
        if keeps_allowed_nulls and is_free_form and value is not call.arguments:
            return value
        required = [
            name for schema in schemas if isinstance(schema.get("required"), list) for name in schema["required"]
        ]
        kept = {}
        for name, held in value.items():
            candidates = [_properties(schema).get(name, schema.get("additionalProperties")) for schema in schemas]
            of_field = _alternatives(candidates, root)
            if held is not None or (keeps_allowed_nulls and (name in required or _allows_null(of_field))):
                kept[name] = conform(held, of_field)
        return kept

    return replace(call, arguments=conform(call.arguments, _alternatives([root], root)))


def _properties(schema: Schema) -> Schema:
    """Some datasets list the properties straight under `parameters`."""
    properties = schema.get("properties")
    if isinstance(properties, dict):
        return properties
    return {} if isinstance(schema.get("type"), str | list) else schema


def _alternatives(schemas: list[Any], root: Schema) -> list[Schema]:
    """Returns the schemas, with all that they refer to or offer a choice of."""
    found: list[Schema] = []
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or any(schema is seen for seen in found):
            continue
        found.append(schema)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]
        if isinstance(schema.get("$ref"), str):
            target: Any = root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return found


def _types(schemas: list[Schema]) -> set[str]:
    written = [schema.get("type") for schema in schemas]
    listed = [name for held in written for name in (held if isinstance(held, list) else [held])]
    return {name.lower() for name in listed if isinstance(name, str)}


def _is_integer(schemas: list[Schema]) -> bool:
    types = _types(schemas)
    return bool(types & _INTEGER_TYPES) and not types & _FLOAT_TYPES


def _allows_null(schemas: list[Schema]) -> bool:
    is_nullable = any(schema.get("nullable") is True for schema in schemas)
    lists_null = any(isinstance(schema.get("enum"), list) and None in schema["enum"] for schema in schemas)
    takes_anything = bool(schemas) and not any({"type", "enum", "const"} & schema.keys() for schema in schemas)
    return "null" in _types(schemas) or is_nullable or lists_null or takes_anything
