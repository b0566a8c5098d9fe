"""The failures that are reported as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable

# A URL that has been through `Path` has one slash after its scheme.
_USER_INFO = re.compile(r"\b((?!hf:)[a-z][a-z0-9+.-]{1,20}:/{1,2})[^\s/]+@", re.IGNORECASE)
_QUERY = re.compile(r"\b([a-z][a-z0-9+.-]{1,20}:/[^\s?]{1,2000}\?)[^\s=]{1,100}=[^\s'\"]*", re.IGNORECASE)


class RunError(Exception):
    """A run that can't go on, for a cause that the message names."""

    exit_status = 1
    kind = "error"  # in failure.json
    culprit: tuple[int, str] | None = None  # the rank at fault and its host, where that is not the one that raises

    def as_kind(self, kind: str, culprit: tuple[int, str] | None = None) -> "RunError":
        self.kind, self.culprit = kind, culprit
        return self


class UserError(RunError):
    """A mistake in what the user gave: the message says what, where, and how to mend it."""

    exit_status = 2
    kind = "refused"


def without_credentials(text: str) -> str:
    """Hides the user, the password and the query of each URL. A signed URL's query is its password."""
    return _QUERY.sub(r"\1***", _USER_INFO.sub(r"\1***@", text))


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence naming the choice nearest to `word`, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""
