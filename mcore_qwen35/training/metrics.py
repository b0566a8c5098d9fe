"""metrics.jsonl, and TensorBoard where it is asked for."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.launch import global_rank
from mcore_qwen35.runtime.packages import is_installed


def check_tensorboard(wanted: bool) -> None:
    if wanted and not is_installed("tensorboard"):
        raise UserError("output.tensorboard needs the tensorboard package: pip install tensorboard.")


class MetricsLog:
    """Only the first rank writes. Rows past `iteration`, from work that no checkpoint kept, are dropped."""

    def __init__(self, folder: Path, iteration: int, tensorboard: bool) -> None:
        self._file = (folder / "metrics.jsonl").open("a+b") if global_rank() == 0 else None
        self._tensorboard: Any = None
        if self._file:
            self._file.truncate(_end_of(self._file, iteration))
        if self._file and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=iteration + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        if self._file:
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()
        for name, value in metrics.items():
            if self._tensorboard and name != "iteration" and value is not None:
                self._tensorboard.add_scalar(name, value, metrics["iteration"])

    def sync(self) -> None:
        """Before a checkpoint, so that no crash leaves one that is ahead of the log."""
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
