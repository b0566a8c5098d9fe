"""The share of a step that its metrics take.

Two runs on one machine differ by more than that, so the code that makes the metrics is timed inside one run.
"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.sides import prepare
from benchmarks.training_speed import SHAPES
from harness.commands import command, into, read_metrics


def time_the_metrics(record: Path) -> None:
    """Appends the seconds of each iteration's metrics to `record`."""
    from mcore_qwen35.pipeline.acceptance import AcceptanceMeter
    from mcore_qwen35.trainer import loop
    from mcore_qwen35.trainer.monitoring.metrics import MetricsLog
    from mcore_qwen35.trainer.monitoring.timeline import Timers
    from mcore_qwen35.trainer.step import trainer
    from mcore_qwen35.trainer.step.routing import RoutingStatistics

    spent: list[float] = []

    def timed(function: Any) -> Any:
        def call(*arguments: Any, **named: Any) -> Any:
            started, result = time.perf_counter(), function(*arguments, **named)
            spent.append(time.perf_counter() - started)
            if function.__name__ == "write":
                with record.open("a") as file:
                    print(sum(spent), file=file)
                spent.clear()
            return result

        return call

    for owner, names in (
        (AcceptanceMeter, ("add", "settle")),
        (RoutingStatistics, ("_count", "take", "metrics")),
        (Timers, ("__call__", "start", "stop")),
        (trainer, ("acceptance_metrics", "step_flops")),
        (loop, ("speed_metrics", "rank_metrics")),
        (MetricsLog, ("write",)),
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))


def main() -> None:
    for name, (config, seq, chat) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            run, hook = prepare(folder, config, seq, 2, 8, "float32", chat), partial(time_the_metrics, folder / "spent")
            command(
                "train", run, {"train": {"train_iters": 8}}, into(folder / "run"), prepare=hook, timeout=900
            ).succeeded()
            steps = [row["step_seconds"] for row in read_metrics(folder / "run")]
            spent = map(json.loads, (folder / "spent").read_text().split())
            print(f"{name:8}{median(part / step for part, step in zip(spent, steps, strict=True)):.2%} of a step")


if __name__ == "__main__":
    main()
