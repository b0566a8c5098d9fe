"""What the first rank shows: live bars on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import count, takewhile
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from mcore_qwen35.config.run import Run
from mcore_qwen35.runtime.launch import global_rank

_SECONDS_BETWEEN_PLAIN_LINES = 10


def _console(stderr: bool = False) -> Console:
    """Paths and other words of the user's are never read as markup, and a log's lines are never folded."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 200)


def say(line: str) -> None:
    if global_rank() == 0:
        print(line, flush=True)


def note(line: str) -> None:
    """For what the run chose or passed over by itself."""
    if global_rank() == 0:
        print(line, file=sys.stderr, flush=True)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD if sys.stdout.isatty() else box.MARKDOWN, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    if global_rank() == 0:
        _console().print(table)


def show_layout(run: Run) -> None:
    say(f"Layout {run.placement.layout} on {run.sizes.world} rank{'s' * (run.sizes.world > 1)} ({run.sizes})")
    rows = [
        (stage.index, stage.pp_rank, stage.vp_stage or 0, stage.describe(), ", ".join(stage.sends))
        for stage in run.placement.stages
    ]
    show_table(("Stage", "PP rank", "Chunk", "Holds", "Sends"), rows)


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Work that ends within a few seconds leaves nothing behind."""
    if global_rank() == 0 and sys.stderr.isatty():
        columns = (TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(*columns, console=_console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            note(f"{title}: {done / total:.0%}")

    yield advance


def _losses(metrics: Mapping[str, Any], prefix: str = "", suffix: str = "") -> str:
    values = {name: metrics.get(prefix + name + suffix) for name in ("lm_loss", "mtp_loss", "dflash_loss")}
    losses = "  ".join(f"{name} {value:.4f}" for name, value in values.items() if value is not None)
    kind = "mtp_step" if values["dflash_loss"] is None else "dflash_slot"
    by_step = (metrics.get(f"{prefix}{kind}{step}_agreement{suffix}") for step in count(1))
    agreement = ", ".join(f"{share:.1%}" for share in takewhile(lambda share: share is not None, by_step))
    return f"{losses}  agreement {agreement}" if agreement else losses


@contextlib.contextmanager
def training_progress(first: int, last: int, log_interval: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that shows an iteration's metrics."""
    recent: deque[Mapping[str, Any]] = deque(maxlen=20)
    live = global_rank() == 0 and sys.stdout.isatty()
    columns = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=_console()) if live else contextlib.nullcontext() as bar:
        task = bar.add_task("", total=last, completed=first) if bar else None

        def show(metrics: Mapping[str, Any]) -> None:
            recent.append(metrics)
            iteration, seconds = metrics["iteration"], sum(row["step_seconds"] for row in recent)
            speed = sum(row["tokens"] for row in recent) / seconds
            left = timedelta(seconds=min(10**9, round((last - iteration) * seconds / len(recent))))
            line = f"{iteration}/{last}  {_losses(metrics)}  {speed:,.0f} tokens/s  {left} left"
            if bar and task is not None:
                bar.update(task, completed=iteration, description=line)
            elif iteration % log_interval == 0 or iteration in (first + 1, last):
                say(f"iteration {line}  grad_norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}")
            for suffix in (key.removeprefix("valid_lm_loss") for key in metrics if key.startswith("valid_lm_loss")):
                say(f"validation at {iteration}{suffix.replace('/', ' of ', 1)}  {_losses(metrics, 'valid_', suffix)}")

        yield show
