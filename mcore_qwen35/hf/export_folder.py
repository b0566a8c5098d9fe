"""Where an export may go, and putting it there whole or not at all."""

import contextlib
import glob
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.files import clear_partials, lock, private_partial, publish

# Lists an export's files. Only a folder that holds these and nothing else is ever replaced.
RECORD = ".export.json"


def check_destination(destination: Path, sources: Iterable[Path | None]) -> None:
    for source in filter(None, sources):
        if source.resolve().is_relative_to(destination.resolve()):
            raise UserError(f"The export to {destination} would overwrite its source, {source}. Choose another folder.")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UserError(f"Can't export to {destination}: it is a file.")
    ours = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        ours = [RECORD, *json.loads((destination / RECORD).read_text())["files"]]
    if foreign := sorted(path.name for path in destination.iterdir() if path.name not in ours):
        raise UserError(
            f"Can't export to {destination}: it holds {foreign[0]}, which no export wrote. "
            "Move that, or choose another folder."
        )


@contextlib.contextmanager
def replacing(destination: Path, iteration: int) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the block ends well."""
    destination = destination.resolve()
    hidden = destination.with_name(f".{destination.name}")
    previous, guard = (hidden.with_name(f"{hidden.name}.{end}") for end in ("previous", "lock"))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        held = guard.open("a")
    except OSError as error:
        raise UserError(f"Can't export to {destination}: {error.strerror}.") from None

    def make_way() -> None:
        check_destination(destination, ())  # again, since an export can take an hour
        if destination.exists():
            shutil.rmtree(previous, ignore_errors=True)
            destination.rename(previous)

    with held:
        if not lock(held):
            raise UserError(f"Another export is writing {destination}.")
        # A lock may be local to its node. Then this ends the other export, which can't publish a mixture of the two.
        clear_partials(hidden.parent, glob.escape(hidden.name), idle_seconds=0)
        with private_partial(hidden) as partial:
            partial.mkdir()
            yield partial
            files = sorted(path.name for path in partial.iterdir())
            (partial / RECORD).write_text(json.dumps({"iteration": iteration, "files": files}))
            publish(partial, destination, make_way)
            shutil.rmtree(previous, ignore_errors=True)
