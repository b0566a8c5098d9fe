"""What an unfinished export has written, kept inside its hidden folder so that the next can go on from there."""

import json
from collections.abc import Iterable
from pathlib import Path

JOURNAL = ".journal"
_IDENTITY = "identity"
_FINISHED = ".finished"


class Journal:
    """Each finished task has a file of its own, so processes need no lock, and a kill spoils at most one."""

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
