"""Writes the metrics to metrics.jsonl, and to TensorBoard and Weights & Biases where they are asked for.

The values come from `step/metrics.py`.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.console import global_rank
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.schema import OutputSection


def check_loggers(output: OutputSection) -> None:
    """Refuses a logger whose package is not installed."""
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(output, key) and not is_installed(package):
            raise UserError(f"output.{key} needs the {package} package: pip install {package}.")


@contextlib.contextmanager
def wandb_run(project: str | None, folder: Path, get_config: Callable[[], dict[str, Any]]) -> Iterator[Any]:
    """Yields the Weights & Biases run, or None. Enter it before the weights load, so that a bad key wastes no load."""
    if global_rank() != 0 or not project:
        yield None
        return
    logged = _start_wandb(project, folder, get_config())
    try:
        yield logged
    finally:
        logged.finish()


def _start_wandb(project: str, folder: Path, config: dict[str, Any]) -> Any:
    """A resumed run goes on in the same Weights & Biases run."""
    import wandb

    id_file = folder / "wandb_id"
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex)
    try:
        logged = wandb.init(
            project=project, name=folder.name, id=id_file.read_text(), resume="allow", dir=folder, config=config
        )
    except wandb.Error as error:
        raise UserError(f"output.wandb_project: {error}") from None
    # W&B's own step can't go back, as a run that resumes from an earlier checkpoint does.
    logged.define_metric("*", step_metric="iteration")
    return logged


class MetricsLog:
    """Only the first rank writes.

    Args:
        folder: The run's `output.dir`.
        iteration: The iteration that the run resumes from. Later rows, which no checkpoint kept, move to a side file.
        tensorboard: Whether to write TensorBoard's events too.
        wandb: What `wandb_run` yielded.
    """

    def __init__(self, folder: Path, iteration: int, tensorboard: bool, wandb: Any = None) -> None:
        self._file: BinaryIO | None = None
        self._tensorboard: Any = None
        self._wandb = wandb
        if global_rank() != 0:
            return
        self._file = (folder / "metrics.jsonl").open("a+b")
        _move_later_rows(self._file, iteration, folder / "metrics.dropped.jsonl")
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=iteration + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        if self._file:
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()
        numbers = {name: value for name, value in metrics.items() if value is not None}
        if "skipped" in numbers:
            numbers["skipped"] = 1  # in place of the reason's text
        if self._wandb:
            self._wandb.log(numbers)
        if self._tensorboard:
            for name, value in numbers.items():
                if name != "iteration":
                    self._tensorboard.add_scalar(name, value, metrics["iteration"])

    def sync(self) -> None:
        """Call it before a checkpoint, so that no crash leaves a checkpoint that is ahead of the log."""
        if self._file:
            os.fsync(self._file.fileno())
        if self._tensorboard:
            self._tensorboard.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._tensorboard:
            self._tensorboard.close()


def _move_later_rows(file: BinaryIO, iteration: int, side_file: Path) -> None:
    end = _end_of(file, iteration)
    file.seek(end)
    dropped = file.read()
    if dropped:
        with side_file.open("ab") as kept:
            kept.write(dropped.removesuffix(b"\n") + b"\n")
        file.truncate(end)


def _end_of(file: BinaryIO, iteration: int) -> int:
    """Returns the offset of the first row that is incomplete or past `iteration`."""
    file.seek(0)
    end = 0
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["iteration"] > iteration:
                break
        except (ValueError, KeyError, TypeError):
            pass  # A line that we didn't write is not ours to drop.
        end += len(line)
    return end
