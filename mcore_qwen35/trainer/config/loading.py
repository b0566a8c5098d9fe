"""Reads a run's YAML and its `section.key=value` overrides into a `RunConfig`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from mcore_qwen35.errors import UserError, did_you_mean, without_credentials
from mcore_qwen35.model.architecture.values import problem_of
from mcore_qwen35.trainer.config.data_section import Columns, Source
from mcore_qwen35.trainer.config.owner import require_own_folder
from mcore_qwen35.trainer.config.reserved import check_reserved
from mcore_qwen35.trainer.config.schema import RunConfig, sections
from mcore_qwen35.weights.sources.text_files import read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 100_000
_MOST_UNKNOWN_KEYS = 50
_UNKNOWN_KEY_ERRORS = ("extra_forbidden", "invalid_key")  # pydantic's types of error
_SOURCE_KEYS = ("data.train", "data.valid", "generate.prompts")
# An override of these is taken as typed: YAML would make something else of `runs/a: b`, `007` or `*`.
_TEXT_KEYS = (
    "model.tokenizer",
    "data.train",
    "data.valid",
    "data.chat_template",
    "data.cache_dir",
    "data.image_dir",
    "generate.prompts",
    "generate.prompt_suffix",
    "generate.model",
    "generate.drafter",
    "generate.output_dir",
    "output.dir",
)


class UnknownKeysError(UserError):
    """Carries the document, so that the keys which are passed on to Megatron can be checked in it too."""

    def __init__(self, lines: list[str], document: dict[str, Any]) -> None:
        super().__init__(lines, document)
        self.lines = lines
        self.document = document

    def __str__(self) -> str:
        return "\n".join(self.lines)


def _plain_resolvers() -> dict[Any, Any]:
    """Returns PyYAML's rules for typing a scalar, less those for dates and for integers that aren't decimal."""
    decimal = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})$")
    resolvers = {}
    for first_character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items():
        kept = [(tag, pattern) for tag, pattern in rules if not tag.endswith(":timestamp")]
        resolvers[first_character] = [(tag, decimal if tag.endswith(":int") else pattern) for tag, pattern in kept]
    return resolvers


class _Loader(yaml.SafeLoader):
    """YAML without its silent surprises: a repeated key is an error, and 010, 1:30 and dates stay as typed."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = _plain_resolvers()  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Reads and validates a run's YAML file. Each override is `section.key=value`, as on the command line."""
    document = load_document(path, overrides)
    config = config_of(document, path)
    if config.output.dir and document.get("output", {}).get("dir") is None:
        require_own_folder(config.output.dir, path)
    return config


def config_of(document: dict[str, Any], path: Path) -> RunConfig:
    """Validates a document that was read from `path`, whose name gives the default `output.dir`."""
    output = document.get("output", {})
    if isinstance(output, dict) and output.get("dir") is None:
        document = document | {"output": output | {"dir": Path("runs") / path.stem}}
    return validate_config(document)


def load_document(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the sections as they are written, with the overrides in them."""
    text = read_text(path, "the config", MAX_YAML_BYTES)
    # Text that was copied from a web page has non-breaking spaces in its indents and after its colons.
    text = re.sub(r"(?m)(^|(?<=:))[ \xa0]+", lambda gap: " " * len(gap[0]), text)
    document = _parse(text, str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected sections such as `model:` and `data:`, each with its keys below it.")
    document = {name: {} if section is None else section for name, section in document.items()}
    for override in overrides:
        _apply(document, override)
    return document


def validate_config(document: dict[str, Any]) -> RunConfig:
    """Returns the config for a document of plain values, or raises a `UserError` that names the key at fault."""
    document = {name: _normalised(name, section) for name, section in {"model": {}, **document}.items()}
    try:
        config = RunConfig.model_validate(document)
    except ValidationError as error:
        # Unknown keys come first: one is often the misspelling of the key that is missing.
        unknown = [found for found in error.errors() if found["type"] == "extra_forbidden"]
        if unknown:
            lines = [_explain(found) for found in unknown[:_MOST_UNKNOWN_KEYS]]
            raise UnknownKeysError(lines, document) from None
        raise UserError(_explain(error.errors()[0])) from None
    check_reserved(config)
    return config


def _normalised(name: str, section: Any) -> Any:
    """Drops each key that has no value, so that it gets its default."""
    if not isinstance(section, dict):
        return section
    return {key: _as_text(f"{name}.{key}", value) for key, value in section.items() if value is not None}


def _is_text(key: str) -> bool:
    return key in _TEXT_KEYS or key.endswith(".path")


def _as_text(key: str, value: Any) -> Any:
    # The config is copied into config.yaml, checkpoints and Weights & Biases.
    is_path = _is_text(key) and key != "generate.prompt_suffix"
    if is_path and without_credentials(str(value)) != str(value):
        raise UserError(f"{key} holds a URL with credentials. No URL is read: download the file, and name its path.")
    return str(value) if _is_text(key) and type(value) is int else value


def _parse(text: str, where: str) -> Any:
    try:
        node = yaml.compose(text, _Loader)
        if node is not None and _too_large(node):
            raise UserError(f"{where}: it expands past the limit of {MAX_YAML_VALUES} values.")
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{where}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{where}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _too_large(root: yaml.Node) -> bool:
    """Aliases let a small file expand without bound."""
    pending = [root]
    count = 0
    while pending and count + len(pending) <= MAX_YAML_VALUES:
        node = pending.pop()
        count += 1
        if isinstance(node, yaml.MappingNode):
            pending += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
    return bool(pending)


def _apply(document: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    name = name.strip()
    section, dot, key = name.partition(".")
    if not (equals and dot and key):
        raise UserError(f"{override!r} is not an override. Write section.key=value.{suggest_key(name)}")
    for sources in _SOURCE_KEYS:
        if name.startswith((f"{sources}.", f"{sources}[")):
            raise UserError(f"{name}: sources are replaced whole, as in '{sources}=[{{path: a.jsonl, name: a}}]'.")
    as_typed = _is_text(name) and text not in ("", "null") and text[0] not in "[{\"'"
    value = text if as_typed else _parse(text, f"the override {name}")
    values = document.setdefault(section, {})
    if not isinstance(values, dict):
        return  # `validate_config` refuses such a section.
    if name.startswith("generate.chat_template_kwargs."):
        key, _, variable = key.partition(".")
        variables = values[key] if isinstance(values.get(key), dict) else {}
        value = {**variables, variable: value}
    document[section] = {**values, key: value}


def suggest_key(name: str) -> str:
    """Returns " Did you mean ...?" with the same key in its right section, or else the nearest spelling, or ""."""
    keys = [f"{section}.{key}" for section, kind in sections().items() for key in kind.model_fields]
    leaf = name.rpartition(".")[2]
    moved = [key for key in keys if key.partition(".")[2] == leaf]
    if moved:
        return f" Did you mean {' or '.join(moved)}?"
    if "." not in name:
        return did_you_mean(name, RunConfig.model_fields) or did_you_mean(name, keys)
    section = name.partition(".")[0]
    in_section = [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]
    return did_you_mean(leaf, in_section, f"{section}.")


def _explain(error: Any) -> str:
    """Puts one of pydantic's errors in the YAML's terms."""
    name = ".".join(str(part) for part in error["loc"][:2])
    in_source = error["loc"][2:] if name in _SOURCE_KEYS else ()  # the source's index, and then keys inside it
    if in_source:
        name += f"[{in_source[0]}]" + "".join(f".{part}" for part in in_source[1:])
    if error["type"] in _UNKNOWN_KEY_ERRORS:
        return _explain_unknown_key(name, in_source)
    if error["type"] == "missing":
        return f"{name} is missing."
    problems = {
        "model_type": "it must be a section of keys",
        "dict_type": "it must be a section of keys",
        "path_type": "it must be one path",
        "literal_error": f"the supported values are {error.get('ctx', {}).get('expected')}",
    }
    problem = problems.get(error["type"], problem_of(error))
    return f"{name} is {repr(error['input'])[:80]}: {problem}."


def _explain_unknown_key(name: str, in_source: tuple[Any, ...]) -> str:
    if name == "parallel.virtual_pipeline_model_parallel_size":
        return f"{name} follows from parallel.pipeline_model_parallel_layout: give that VP * PP stages."
    if in_source:
        keys = Columns.model_fields if len(in_source) > 2 else Source.model_fields
        suggestion = did_you_mean(str(in_source[-1]), keys)
    else:
        section = sections().get(name.partition(".")[0]) or RunConfig
        keys = section.model_fields
        suggestion = suggest_key(name)
    hint = suggestion or f" The keys here: {', '.join(keys)}"
    return f"Unknown key {name}.{hint}"
