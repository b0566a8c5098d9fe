"""`output.dir/status`. Job scripts read it, since torchrun turns every exit status but 0 into 1."""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Literal

from mcore_qwen35.weights.files import write_whole

STATUS = "status"
Status = Literal["running", "resumable", "finished", "failed"]
# It waits in the background until its input is closed, and then rewrites the file that is its output.
_SENTRY = "exec 3<&0; (read line <&3; echo failed >/dev/stdout) &"


def set_status(folder: Path, status: Status) -> None:
    """Replaces the file with a new one, which the shell of `mark_running` no longer reaches."""
    write_whole(folder / STATUS, status + "\n")


def read_status(folder: Path) -> str | None:
    """Returns None if the folder has no status that can be read."""
    try:
        return (folder / STATUS).read_text().strip()
    except (OSError, ValueError):
        return None


def mark_running(folder: Path) -> None:
    """Sets the status, and leaves a shell that turns it into `failed` when this process ends, even by SIGKILL.

    Any later status is a new file, so the shell then writes to one that has no name.
    """
    set_status(folder, "running")
    read_end, _ = os.pipe()  # The other end stays open for as long as this process lives.
    with (folder / STATUS).open("r+b") as status:
        subprocess.run(
            ["/bin/sh", "-c", _SENTRY],
            stdin=read_end,
            stdout=status,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
    os.close(read_end)


def replace_running(folder: Path) -> None:
    """Call it when the launch that wrote `running` is known to have ended."""
    with contextlib.suppress(OSError):  # A full disk may be what ended it.
        if read_status(folder) == "running":
            set_status(folder, "failed")
