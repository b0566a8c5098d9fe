"""Keeps what is made from a user's files as private as they are."""

import stat
from collections.abc import Iterable, Sequence
from pathlib import Path


def keep_as_private(made: Path, sources: Sequence[Path]) -> None:
    """Takes away the rights of whoever can't read all of `sources`. With none, as for a Hub dataset, only ours stay."""
    status = made.stat()
    allowed = stat.S_IRWXU | stat.S_ISGID
    if sources and all(_can_read(source, status.st_gid) for source in sources):
        allowed |= stat.S_IRWXG
    if sources and all(_can_read(source, None) for source in sources):
        allowed |= stat.S_IRWXO
    mode = stat.S_IMODE(status.st_mode)
    if mode & ~allowed:
        made.chmod(mode & allowed)


def keep_as_private_as_each(made: Path, datasets: Iterable[Sequence[Path]]) -> None:
    """Takes each dataset's files. A Hub dataset has none and counts as private, which one list would not show."""
    for files in datasets:
        keep_as_private(made, files)


def _can_read(file: Path, group: int | None) -> bool:
    """Returns whether another user can reach and read the file, if they are in `group` and no other."""
    file = file.resolve()
    for path in (file, *file.parents):
        status = path.stat()
        if status.st_gid == group:
            needed = stat.S_IRGRP if path == file else stat.S_IXGRP
        else:
            needed = stat.S_IROTH if path == file else stat.S_IXOTH
        if not status.st_mode & needed:
            return False
    return True
