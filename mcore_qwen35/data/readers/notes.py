"""What there is to tell the user about how a source was read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Notes:
    read_as: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # rows that were not taken as they stood, by what happened
    first: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, where)

    def lines(self) -> list[str]:
        counted = [f"{count:,} {what} (first: {self.first[what]})" for what, count in self.counts.items()]
        return [f"read as {shape}" for shape in self.read_as[:3]] + counted
