"""An export's folder: where it may go, and putting it there whole or not at all.

An export is written in a hidden folder, and renamed when it is whole. A journal in that folder lets an interrupted
export resume.
"""

import contextlib
import errno
import glob
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.files import clear_partials, lock, new_partial, partials, publish, remove
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, checkpoint_name

# Says what an export came from, and lists its files. Only a folder that holds these and nothing else is ever replaced.
RECORD = ".export.json"
JOURNAL = ".journal"
_IDENTITY = "identity"
_FINISHED = ".finished"
# What becomes of an export in the way, if it is another run's or a later iteration's.
IfTaken = Literal["refuse", "replace", "set_aside"]


@dataclass(frozen=True)
class Provenance:
    """The run and the checkpoint that an export came from."""

    iteration: int
    run: str | None = None  # Exports of f7c981d and earlier record only the iteration.
    checkpoint: str | None = None  # its folder
    checkpoint_id: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Provenance":
        manifest = checkpoint.manifest
        return cls(manifest.iteration, checkpoint.run_id, str(checkpoint.folder.absolute()), manifest.id)


def provenance_of(export: Path) -> Provenance | None:
    """Returns None where there is no export."""
    try:
        record = json.loads((export / RECORD).read_text())
        return Provenance(record["iteration"], record.get("run"), record.get("checkpoint"), record.get("checkpoint_id"))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_of_same_run(export: Path, found: Provenance, wanted: Provenance) -> bool:
    """An export whose record names no run belongs to the run whose output folder it is in."""
    if found.run or not wanted.checkpoint:
        return found.run == wanted.run
    output_dir = Path(wanted.checkpoint).parent.parent
    return export.parent.resolve() == output_dir.resolve()


def set_aside(export: Path) -> None:
    """Gives an export a name that says what it is, such as hf.iter_0000500."""
    found = provenance_of(export)
    assert found
    stem = f"{export.name}.{checkpoint_name(found.iteration)}"
    kept = export.with_name(stem)
    number = 0
    while kept.exists():
        number += 1
        kept = export.with_name(f"{stem}.{number}")
    export.rename(kept)
    note(f"warning: {export} held another model than the run's latest, so it is now {kept}.")


def _why_to_keep(destination: Path, wanted: Provenance) -> str | None:
    found = provenance_of(destination)
    if not found:
        return None
    if not is_of_same_run(destination, found, wanted):
        return f"another run's export, of {found.checkpoint}" if found.checkpoint else "another run's export"
    if found.iteration > wanted.iteration:
        return f"iteration {found.iteration}, which is later than {wanted.iteration}"
    return None


def _refuse_if_taken(destination: Path, wanted: Provenance) -> None:
    reason = _why_to_keep(destination, wanted)
    if reason:
        raise UserError(f"{destination} holds {reason}. Choose another folder with --to, or pass --overwrite.")


def check_destination(destination: Path, sources: Iterable[Path | None]) -> None:
    """Refuses a destination that holds any of `sources`, or any file that no export wrote."""
    for source in sources:
        if source and source.resolve().is_relative_to(destination.resolve()):
            raise UserError(f"The export to {destination} would overwrite its source, {source}. Choose another folder.")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UserError(f"Can't export to {destination}: it is a file.")
    ours = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        ours = [RECORD, *_recorded_files(destination)]
    foreign = sorted(path.name for path in destination.iterdir() if path.name not in ours)
    if foreign:
        raise UserError(
            f"Can't export to {destination}: it holds {foreign[0]}, which no export wrote. "
            "Move that, or choose another folder."
        )


@contextlib.contextmanager
def replacing(
    destination: Path, provenance: Provenance, if_taken: IfTaken, identity: str | None = None
) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `destination` if the block ends well.

    Args:
        destination: The export's folder. An earlier export there stays until the new one is whole.
        provenance: What the export comes from, for the record.
        if_taken: What becomes of an export there that is not this run's, of this iteration or an earlier one.
        identity: A digest of all that decides the export's bytes. With one, an interruption leaves the folder, and the
            next export of the same identity is given it again. Otherwise the folder is empty.
    """
    destination = destination.resolve()
    hidden = destination.with_name(f".{destination.name}")
    previous = hidden.with_name(f"{hidden.name}.previous")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        guard = hidden.with_name(f"{hidden.name}.lock").open("a")
    except OSError as error:
        raise UserError(f"Can't export to {destination}: {error.strerror}.") from None

    def make_way() -> None:
        check_destination(destination, ())  # again, since an export can take an hour
        if if_taken == "refuse":
            _refuse_if_taken(destination, provenance)
        if if_taken == "set_aside" and _why_to_keep(destination, provenance):
            set_aside(destination)
        remove(partial / JOURNAL)
        if destination.exists():
            remove(previous)
            destination.rename(previous)

    with guard:
        if not lock(guard):
            raise UserError(f"Another export is writing {destination}.")
        if not destination.exists() and _is_whole(previous):  # A kill came between the two renames.
            previous.rename(destination)
        if if_taken == "refuse":
            _refuse_if_taken(destination, provenance)
        partial = _claim_partial(hidden, identity)
        try:
            yield partial
            files = sorted(path.name for path in partial.iterdir() if path.name not in (JOURNAL, RECORD))
            record = asdict(provenance) | {"files": files}
            (partial / RECORD).write_text(json.dumps(record, indent=1))
            publish(partial, destination, make_way)
        except BaseException as error:
            if not identity or not _is_worth_resuming(error):
                remove(partial)
            raise
        remove(previous)


def _claim_partial(hidden: Path, identity: str | None) -> Path:
    """Returns a folder under a new name, and removes those of all other exports to the same place.

    A lock may be local to its node. Then the other export fails once its folder is renamed, and publishes nothing.
    """
    partial = new_partial(hidden)
    pattern = glob.escape(hidden.name)
    for interrupted in partials(hidden.parent, pattern):
        if identity and not partial.exists() and Journal(interrupted).identity() == identity:
            interrupted.rename(partial)
    clear_partials(hidden.parent, pattern, idle_seconds=0, keep=partial)
    if not partial.exists():
        partial.mkdir()
        if identity:
            Journal(partial).begin(identity)
    return partial


def _is_worth_resuming(error: BaseException) -> bool:
    """A refusal would recur, and on a full disk the run's next checkpoint needs the room."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return not (is_disk_full or isinstance(error, UserError))


def _recorded_files(export: Path) -> list[str]:
    record = json.loads((export / RECORD).read_text())
    return record["files"]


def _is_whole(export: Path) -> bool:
    try:
        files = _recorded_files(export)
    except (OSError, ValueError, KeyError):
        return False
    return all((export / name).exists() for name in files)


class Journal:
    """Which tasks of an unfinished export are done.

    Each finished task has a file of its own, so processes need no lock, and a kill spoils at most one.
    """

    def __init__(self, export: Path) -> None:
        self._export = export
        self._folder = export / JOURNAL

    def begin(self, identity: str) -> None:
        self._folder.mkdir()
        (self._folder / _IDENTITY).write_text(identity)

    def identity(self) -> str | None:
        try:
            return (self._folder / _IDENTITY).read_text()
        except (OSError, ValueError):
            return None

    def record(self, task: str, paths: Iterable[Path]) -> None:
        """Call it once the task's writes to `paths` are on the disk. A journal that was never begun records nothing."""
        if self._folder.is_dir():
            sizes = {path.name: path.stat().st_size for path in paths}
            (self._folder / f"{task}{_FINISHED}").write_text(json.dumps(sizes))

    def finished_tasks(self) -> set[str]:
        """Returns their names. It forgets a task whose files have since been cut short or removed."""
        finished = set()
        for entry in list(self._folder.glob(f"*{_FINISHED}")):
            if self._files_are_there(entry):
                finished.add(entry.stem)
            else:
                entry.unlink()
        return finished

    def _files_are_there(self, entry: Path) -> bool:
        try:
            sizes = json.loads(entry.read_text())
            return all((self._export / name).stat().st_size == size for name, size in sizes.items())
        except (FileNotFoundError, ValueError):
            return False
