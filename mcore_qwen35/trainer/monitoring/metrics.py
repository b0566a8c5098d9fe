"""metrics.jsonl, and TensorBoard and Weights & Biases where they are asked for."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.console import global_rank
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.run import Run


def check_loggers(run: Run) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(run.config.output, key) and not is_installed(package):
            raise UserError(f"output.{key} needs the {package} package: pip install {package}.")


@contextlib.contextmanager
def wandb_run(run: Run) -> Iterator[Any]:
    """Yields the Weights & Biases run, or None. Enter it before the weights load, so that a bad key wastes no load."""
    if global_rank() != 0 or not run.config.output.wandb_project:
        yield None
        return
    logged = _start_wandb(run)
    try:
        yield logged
    finally:
        logged.finish()


def _start_wandb(run: Run) -> Any:
    """A resumed run goes on in the same Weights & Biases run."""
    import wandb

    name = run.output_dir / "wandb_id"
    if not name.exists():
        name.write_text(uuid.uuid4().hex)
    try:
        logged = wandb.init(
            project=run.config.output.wandb_project,
            name=run.output_dir.name,
            id=name.read_text(),
            resume="allow",
            dir=run.output_dir,
            config=run.resolved(),
        )
    except wandb.Error as error:
        raise UserError(f"output.wandb_project: {error}") from None
    # Its own step can't go back, as a run that resumes from an earlier checkpoint does.
    logged.define_metric("*", step_metric="iteration")
    return logged


class MetricsLog:
    """Only the first rank writes. Rows past `iteration`, from work that no checkpoint kept, move to a side file."""

    def __init__(self, run: Run, iteration: int, wandb: Any = None) -> None:
        self._file = (run.output_dir / "metrics.jsonl").open("a+b") if global_rank() == 0 else None
        self._tensorboard: Any = None
        self._wandb = wandb
        if self._file:
            end = self._file.seek(_end_of(self._file, iteration))
            if dropped := self._file.read():
                with (run.output_dir / "metrics.dropped.jsonl").open("ab") as kept:
                    kept.write(dropped.removesuffix(b"\n") + b"\n")
                self._file.truncate(end)
        if self._file and run.config.output.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(run.output_dir / "tensorboard"), purge_step=iteration + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        if self._file:
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()
        numbers = {name: 1 if name == "skipped" else value for name, value in metrics.items() if value is not None}
        if self._wandb:
            self._wandb.log(numbers)
        for name, value in numbers.items():
            if self._tensorboard and name != "iteration":
                self._tensorboard.add_scalar(name, value, metrics["iteration"])

    def sync(self) -> None:
        """Call it before a checkpoint, so that no crash leaves one that is ahead of the log."""
        if self._file:
            os.fsync(self._file.fileno())
        if self._tensorboard:
            self._tensorboard.flush()

    def close(self) -> None:
        for writer in filter(None, (self._file, self._tensorboard)):
            writer.close()


def _end_of(file: BinaryIO, iteration: int) -> int:
    file.seek(0)
    end = 0
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["iteration"] > iteration:
                break
        except (ValueError, KeyError, TypeError):
            pass  # not ours to drop
        end += len(line)
    return end
