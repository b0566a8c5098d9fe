"""What there is to tell the user about how a source was read."""

from collections import Counter
from dataclasses import dataclass, field

UNREAD = "rows with {} in a message, which is not read"
_UNREAD_ENDING = UNREAD.partition("{}")[2]
_MOST_KINDS = 30


@dataclass
class Notes:
    read_as: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # rows that were not taken as they stood, by what happened
    first: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, where)

    def extend(self, later: "Notes") -> None:
        """Rows may have any number of unread fields, so only the first few are counted by name."""
        for what, count in later.counts.items():
            is_past_limit = what not in self.counts and len(self.counts) >= _MOST_KINDS
            is_unread_field = what.endswith(_UNREAD_ENDING)
            name = UNREAD.format("yet other fields") if is_past_limit and is_unread_field else what
            self.counts[name] += count
            self.first.setdefault(name, later.first[what])

    def lines(self) -> list[str]:
        counted = [f"{count:,} {what} (first: {self.first[what]})" for what, count in self.counts.items()]
        return [f"read as {shape}" for shape in self.read_as[:3]] + counted
