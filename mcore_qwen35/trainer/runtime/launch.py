"""Starts a command's local ranks where torchrun hasn't, and ends them together.

torch's elastic launcher takes 3.3 s and 225 MB to import, before any rank starts. It also kills its ranks 30 s after a
SIGTERM, when ours are still saving.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mcore_qwen35.compat.processes import die_with_parent
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.weights.files import write_whole

RENDEZVOUS_VARIABLE = "MCORE_QWEN35_RENDEZVOUS"
MAX_LOCAL_RANKS = 16
ENTRY_POINT = ["mcore_qwen35"]  # the module that local ranks run, with its options; the virtual GPU has its own
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# Files in `node_scratch`.
FIRST_FAILURE = "first-failure"  # holds the exit status of the failure that was shown
WATCHING = "watching"  # exists while the ranks watch each other
_ENDED = "ended-"  # with a rank's number after it, says which signal ended that rank
_SECONDS_TO_REPORT = 20
_SECONDS_TO_EXIT = 5


def node_scratch() -> Path | None:
    """Returns a folder that this launch's ranks on this node share, and no other launch does."""
    meeting_place = os.environ.get(RENDEZVOUS_VARIABLE)
    if meeting_place:
        return Path(meeting_place.removeprefix("file://")).parent
    # torchrun gives each local rank <attempt>/<local rank>/error.json.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parent.parent if error_file.name == "error.json" else None


def signal_that_ended(rank: int, is_dead: bool) -> str | None:
    """Returns our launcher's words for the signal that ended a rank. None if none did, or under another launcher.

    The launcher learns the signal when the rank's last thread has exited, which may be after others notice the death.
    So this waits for the launcher if the rank `is_dead`.
    """
    scratch = node_scratch()
    if scratch is None or RENDEZVOUS_VARIABLE not in os.environ:
        return None
    note = scratch / f"{_ENDED}{rank}"
    seconds = _SECONDS_TO_EXIT if is_dead else 0
    deadline = time.monotonic() + seconds
    while not note.exists():
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)
    return note.read_text()


def check_local_ranks(count: int) -> None:
    """Refuses a job that is too large to start without torchrun."""
    if count > MAX_LOCAL_RANKS:
        raise UserError(
            f"This run needs {count} ranks, and without torchrun at most {MAX_LOCAL_RANKS} are started. "
            "Launch it with torchrun, or try it with `check`."
        )


def run_command_on_ranks(words: Sequence[str], count: int) -> int:
    """Runs one of our command lines as `count` local ranks, and returns the job's exit status."""
    # The working directory may be a clone with another copy of the package, and -P keeps it off the ranks' path.
    is_here = Path(__file__).resolve().parents[3] == Path.cwd()
    options = [] if is_here else ["-P"]
    return run_local_ranks([*options, "-m", *ENTRY_POINT, *words], count)


def run_local_ranks(arguments: Sequence[str], count: int) -> int:
    """Runs `python ARGUMENTS` as `count` ranks on loopback, and returns the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="mcore-qwen35-") as scratch:
        environment = {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count)),
            "GLOO_SOCKET_IFNAME": "lo",
            **os.environ,
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            RENDEZVOUS_VARIABLE: f"file://{scratch}/store",
        }
        ranks = [
            subprocess.Popen(
                [sys.executable, *arguments],
                env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                preexec_fn=die_with_parent,
                process_group=0,  # Ctrl-C reaches each rank once, through us
                stdin=subprocess.DEVNULL,
            )
            for rank in range(count)
        ]

        def forward(number: int, frame: object) -> None:
            for rank in ranks:
                rank.send_signal(number)

        previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        try:
            return _wait(ranks, Path(scratch))
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)


def _wait(ranks: list["subprocess.Popen[bytes]"], scratch: Path) -> int:
    while True:
        statuses = _poll(ranks, scratch)
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                return _after_a_signal(ranks, rank, scratch)
        failures = [status for status in statuses if status]
        if failures:
            return failures[0]
        if None not in statuses:
            return 0
        time.sleep(0.05)


def _poll(ranks: list["subprocess.Popen[bytes]"], scratch: Path) -> list[int | None]:
    """Returns the ranks' exit statuses, and leaves a note for each rank that a signal has ended."""
    statuses = [rank.poll() for rank in ranks]
    for rank, status in enumerate(statuses):
        note = scratch / f"{_ENDED}{rank}"
        if status is not None and status < 0 and not note.exists():
            write_whole(note, _in_words(signal.Signals(-status)))
    return statuses


def _in_words(cause: signal.Signals) -> str:
    hint = " (often the kernel, out of memory)" if cause == signal.SIGKILL else ""
    return f"was ended by {cause.name}{hint}"


def _after_a_signal(ranks: list["subprocess.Popen[bytes]"], ended: int, scratch: Path) -> int:
    """Ranks that watch each other get time to write their stacks and report."""
    seconds = _SECONDS_TO_REPORT if (scratch / WATCHING).exists() else 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        statuses = _poll(ranks, scratch)
        reported = [status for status in statuses if status and status > 0]
        if reported:
            return reported[0]
        if None not in statuses:
            break
        time.sleep(0.05)
    host = socket.gethostname()
    what = _in_words(signal.Signals(-ranks[ended].returncode))
    raise RunError(f"Rank {ended} on {host} {what}, so all ranks were.").as_kind("rank_died", (ended, host))
