"""The failures that are reported as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable, Mapping

# A URL that has been through `Path` has one slash after its scheme.
_USER_INFO = re.compile(r"\b((?!hf:)[a-z][a-z0-9+.-]{1,20}:/{1,2})(?:[^\s/:]+:\S+|[^\s/]+)@", re.IGNORECASE)
_QUERY = re.compile(r"\b([a-z][a-z0-9+.-]{1,20}:/[^\s?]{1,2000}\?)[^\s=]{1,100}=[^\s'\"]*", re.IGNORECASE)

# How a `SettingError` names settings to someone who wrote a YAML file. `bridge.arguments` has the library's words.
YAML_WORDS = {
    "megatron": "megatron.",  # before a field of TransformerConfig
    "parallel": "parallel.",  # before a parallel size
    "megatron_settings": "the `megatron:` settings",
    "model_path": "model.path",
    "backend_is": "model.backend: ",
    "mtp_steps": "mtp.num_steps",
    "leave_out_mtp": "set mtp.num_steps: 0",
    "use_random_weights": "set model.init: random",
    "without_a_head": "Set model.init_mtp: random to start one, or mtp.num_steps: 0 to train without.",
}


class RunError(Exception):
    """A run that can't go on, for a cause that the message names."""

    exit_status = 1
    kind = "error"  # in failure.json
    culprit: tuple[int, str] | None = None  # the rank at fault and its host, where that is not the one that raises

    def as_kind(self, kind: str, culprit: tuple[int, str] | None = None) -> "RunError":
        self.kind = kind
        self.culprit = culprit
        return self


class UserError(RunError):
    """A mistake in what the user gave: the message says what, where, and how to mend it."""

    exit_status = 2
    kind = "refused"


class SettingError(UserError):
    """A mistake in a setting that a YAML file and the library's arguments name differently.

    The message is a template for `str.format`. Its fields are the given facts, and the keys of `YAML_WORDS`.
    """

    def __init__(self, template: str, **facts: object) -> None:
        super().__init__(template)
        self.template = template
        self.facts = facts

    def __str__(self) -> str:
        return self.worded(YAML_WORDS)

    def worded(self, words: Mapping[str, str]) -> str:
        return self.template.format_map({**words, **self.facts})


def without_credentials(text: str) -> str:
    """Hides the user, the password and the query of each URL. A signed URL's query is its password."""
    return _QUERY.sub(r"\1***", _USER_INFO.sub(r"\1***@", text))


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence naming the choice nearest to `word`, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""
