"""What a training run shows of its layout and its progress."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from itertools import count
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from mcore_qwen35.console import global_rank, plain_console, say, show_table
from mcore_qwen35.layout import Placement
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.trainer.config.sizes import Sizes

_RECENT_STEPS = 20  # that the speed and the time left are averaged over


def show_layout(placement: Placement, sizes: Sizes) -> None:
    """Prints the layout, and a table of what each stage holds and sends."""
    ranks = "ranks" if sizes.world > 1 else "rank"
    say(f"Layout {placement.layout} on {sizes.world} {ranks} ({sizes})")
    rows = [
        (stage.index, stage.pp_rank, stage.vp_stage or 0, stage.describe(), ", ".join(stage.sends))
        for stage in placement.stages
    ]
    show_table(("Stage", "PP rank", "Chunk", "Holds", "Sends"), rows)


@contextlib.contextmanager
def training_progress(
    done: int, last: int, log_interval: int, drafter: Drafter | None
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that shows an iteration's metrics: on a live bar in a terminal, and otherwise as lines.

    Args:
        done: The iterations that earlier launches ran.
        last: The run's last iteration.
        log_interval: The iterations between two plain lines.
    """
    recent: deque[Mapping[str, Any]] = deque(maxlen=_RECENT_STEPS)
    is_live = global_rank() == 0 and sys.stdout.isatty()
    columns = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=plain_console()) if is_live else contextlib.nullcontext() as bar:
        task = bar.add_task("", total=last, completed=done) if bar else None

        def show_step(metrics: Mapping[str, Any]) -> None:
            recent.append(metrics)
            iteration = metrics["iteration"]
            seconds = sum(row["step_seconds"] for row in recent)
            speed = sum(row["tokens"] for row in recent) / seconds
            seconds_left = round((last - iteration) * seconds / len(recent))
            left = timedelta(seconds=min(10**9, seconds_left))
            line = f"{iteration}/{last}  {_losses(metrics, drafter)}  {speed:,.0f} tokens/s  {left} left"
            if bar and task is not None:
                bar.update(task, completed=iteration, description=line)
            elif iteration % log_interval == 0 or iteration in (done + 1, last):
                say(f"iteration {line}  grad_norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}")

        def show(metrics: Mapping[str, Any]) -> None:
            if metrics.get("skipped"):
                say(f"iteration {metrics['iteration']} is skipped: {metrics['skipped']}")
            else:
                show_step(metrics)
            for key in metrics:
                if key.startswith("valid_lm_loss"):
                    _show_validation(metrics, drafter, suffix=key.removeprefix("valid_lm_loss"))

        yield show


def _losses(metrics: Mapping[str, Any], drafter: Drafter | None, prefix: str = "", suffix: str = "") -> str:
    names = ["lm_loss", f"{drafter.name}_loss"] if drafter else ["lm_loss"]
    return "  ".join(f"{name} {metrics[prefix + name + suffix]:.4f}" for name in names)


def _show_validation(metrics: Mapping[str, Any], drafter: Drafter | None, suffix: str) -> None:
    """`suffix` is empty for all sources together, and otherwise `/` and a source's name."""
    source = suffix.replace("/", " of ", 1)
    line = f"validation at {metrics['iteration']}{source}  {_losses(metrics, drafter, 'valid_', suffix)}"
    if drafter:
        for name in ("agreement", "acceptance"):
            rates = []
            for step in count(1):
                rate = metrics.get(f"valid_{drafter.name}_{drafter.step_name}{step}_{name}{suffix}")
                if rate is None:
                    break
                rates.append(f"{rate:.1%}")
            if rates:
                line += f"  {name} {', '.join(rates)}"
    say(line)
