"""What a training run shows of its layout and its progress."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from itertools import count, takewhile
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from mcore_qwen35.console import global_rank, plain_console, say, show_table
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.trainer.config.run import Run


def show_layout(run: Run) -> None:
    say(f"Layout {run.placement.layout} on {run.sizes.world} rank{'s' * (run.sizes.world > 1)} ({run.sizes})")
    rows = [
        (stage.index, stage.pp_rank, stage.vp_stage or 0, stage.describe(), ", ".join(stage.sends))
        for stage in run.placement.stages
    ]
    show_table(("Stage", "PP rank", "Chunk", "Holds", "Sends"), rows)


def _losses(metrics: Mapping[str, Any], drafter: Drafter | None, prefix: str = "", suffix: str = "") -> str:
    names = ["lm_loss", f"{drafter.name}_loss"] if drafter else ["lm_loss"]
    losses = "  ".join(f"{name} {metrics[prefix + name + suffix]:.4f}" for name in names)
    kind = drafter and f"{drafter.name}_{drafter.step_name}"
    for name in ("agreement", "acceptance") if prefix else ():
        by_step = (metrics.get(f"{prefix}{kind}{step}_{name}{suffix}") for step in count(1))
        if shares := ", ".join(f"{share:.1%}" for share in takewhile(lambda share: share is not None, by_step)):
            losses += f"  {name} {shares}"
    return losses


@contextlib.contextmanager
def training_progress(run: Run, first: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that shows an iteration's metrics."""
    last, log_interval = run.train_iters, run.config.train.log_interval
    recent: deque[Mapping[str, Any]] = deque(maxlen=20)
    live = global_rank() == 0 and sys.stdout.isatty()
    columns = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=plain_console()) if live else contextlib.nullcontext() as bar:
        task = bar.add_task("", total=last, completed=first) if bar else None

        def show_step(metrics: Mapping[str, Any]) -> None:
            recent.append(metrics)
            iteration, seconds = metrics["iteration"], sum(row["step_seconds"] for row in recent)
            speed = sum(row["tokens"] for row in recent) / seconds
            left = timedelta(seconds=min(10**9, round((last - iteration) * seconds / len(recent))))
            line = f"{iteration}/{last}  {_losses(metrics, run.drafter)}  {speed:,.0f} tokens/s  {left} left"
            if bar and task is not None:
                bar.update(task, completed=iteration, description=line)
            elif iteration % log_interval == 0 or iteration in (first + 1, last):
                say(f"iteration {line}  grad_norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}")

        def show(metrics: Mapping[str, Any]) -> None:
            if reason := metrics.get("skipped"):
                say(f"iteration {metrics['iteration']} is skipped: {reason}")
            else:
                show_step(metrics)
            for suffix in (key.removeprefix("valid_lm_loss") for key in metrics if key.startswith("valid_lm_loss")):
                losses = _losses(metrics, run.drafter, "valid_", suffix)
                say(f"validation at {metrics['iteration']}{suffix.replace('/', ' of ', 1)}  {losses}")

        yield show
