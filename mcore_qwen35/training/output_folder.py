"""`output.dir`, which one run at a time may write. Nothing here needs torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import yaml

from mcore_qwen35.config.run import Run
from mcore_qwen35.runtime.console import note
from mcore_qwen35.runtime.failures.record import begin_recording
from mcore_qwen35.runtime.files import remove, sole_writer, write_whole
from mcore_qwen35.sources.checkpoints import CHECKPOINTS, PARTIAL

EXPORT = "hf"
ADAPTER = "adapter"
_HEADING = "# Resolved by mcore-qwen35, and written again at each start.\n"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with sole_writer(folder / ".lock", "output.dir"):
        begin_recording(folder)
        yield


def clear_leftovers(folder: Path) -> None:
    """Removes what a killed run left of its checkpoints."""
    for left in (folder / CHECKPOINTS).glob("iter_*.*"):
        if left.suffix == PARTIAL:
            note(f"warning: {left} is a half-written checkpoint. It is passed over and removed.")
        if left.suffix in (PARTIAL, ".deleting"):
            remove(left)


def begin(run: Run) -> None:
    """Records the config and the status. Call it once nothing can refuse the start."""
    record = run.output_dir / "config.yaml"
    if record.exists() and not record.read_bytes().startswith(_HEADING.encode()):
        record = record.with_name("config.resolved.yaml")
        note(f"{run.output_dir / 'config.yaml'} is not one that a run wrote, so the resolved config goes to {record}.")
    write_whole(record, _HEADING + yaml.safe_dump(run.resolved(), sort_keys=False, allow_unicode=True))
    set_status(run.output_dir, "running")


def set_status(folder: Path, status: Literal["running", "resumable", "finished"]) -> None:
    """Job scripts read this, since torchrun turns every exit status but 0 into 1."""
    write_whole(folder / "status", status + "\n")
