"""metrics.jsonl, and TensorBoard where it is asked for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.packages import is_installed


def check_tensorboard(wanted: bool) -> None:
    if wanted and not is_installed("tensorboard"):
        raise UserError("output.tensorboard needs the tensorboard package: pip install tensorboard.")


class MetricsLog:
    """Only the first rank makes one. Rows past `iteration`, from work that no checkpoint kept, are dropped."""

    def __init__(self, folder: Path, iteration: int, tensorboard: bool) -> None:
        self._file = (folder / "metrics.jsonl").open("a+b")
        self._file.truncate(self._end_of(iteration))
        self._tensorboard: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=iteration + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(metrics).encode() + b"\n")
        self._file.flush()
        for name, value in metrics.items():
            if self._tensorboard and name != "iteration" and value is not None:
                self._tensorboard.add_scalar(name, value, metrics["iteration"])

    def close(self) -> None:
        self._file.close()
        if self._tensorboard:
            self._tensorboard.close()

    def _end_of(self, iteration: int) -> int:
        self._file.seek(0)
        end = 0
        for line in self._file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["iteration"] > iteration:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # not ours to drop
            end += len(line)
        return end
