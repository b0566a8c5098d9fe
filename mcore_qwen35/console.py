"""What the first rank shows: live bars on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from mcore_qwen35.errors import without_credentials

_LOG = logging.getLogger("mcore_qwen35")
_SECONDS_BETWEEN_PLAIN_LINES = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def launched_ranks() -> int | None:
    """Returns the world size that torchrun, or our own launcher, gave this process."""
    return int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ and "RANK" in os.environ else None


def global_rank() -> int:
    return int(os.environ["RANK"]) if launched_ranks() else 0


def printable(text: str) -> str:
    """Spells out the characters that a terminal would take for commands. Tabs and newlines stay."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def plain_console(stderr: bool = False) -> Console:
    """Paths and other words of the user's are never read as markup, and a log's lines are never folded."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 200)


def say(line: str) -> None:
    if global_rank() == 0:
        print(printable(line), flush=True)


def note(line: str, on_any_rank: bool = False) -> None:
    """Logs what the run chose or passed over by itself. A host sets the level and the handlers of its own loop."""
    if on_any_rank or global_rank() == 0:
        _LOG.log(logging.WARNING if line.startswith("warning:") else logging.INFO, printable(without_credentials(line)))


def show_notes() -> None:
    """Sends all notes to standard error, as the commands do."""
    _LOG.handlers = [logging.StreamHandler()]
    _LOG.propagate = False
    _LOG.setLevel(logging.INFO)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD if sys.stdout.isatty() else box.MARKDOWN, show_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    if global_rank() == 0:
        plain_console().print(table)


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Work that ends within a few seconds leaves nothing behind."""
    if global_rank() == 0 and sys.stderr.isatty():
        columns = (TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(*columns, console=plain_console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            note(f"{title}: {done / total:.0%}")

    yield advance
