"""Locks that end with their process, and writes that a crash can't leave half made.

A file or folder is written under a temporary name, as a "partial", and renamed when it is whole.
"""

import contextlib
import errno
import fcntl
import glob
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.progress import note_progress

_TOKEN_BYTES = 8
_ANY_TOKEN = "[0-9a-f]" * 2 * _TOKEN_BYTES
# No process can see whether a writer on another host lives, so one that writes nothing for this long counts as dead.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def lock(file: IO[Any], shared: bool = False, wait: bool = False) -> bool:
    """Locks an open file until it is closed, and returns whether it got the lock.

    Args:
        file: The file to lock.
        shared: Take a reader's lock, which other readers may hold too.
        wait: Wait for the lock, rather than return False while another process has it.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise UserError(
            f"The file system of {file.name} has no locks. Use another, or mount it with `flock`."
        ) from None
    return True


@contextlib.contextmanager
def sole_writer(lock_file: Path, key: str) -> Iterator[None]:
    """Makes the lock file's folder, and refuses if another run holds the lock. `key` is the setting that named it."""
    folder = lock_file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        guard = lock_file.open("a")
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"{key}: can't write in {folder}: {reason}.") from None
    with guard:
        if not lock(guard):
            raise UserError(f"{key}: another run is writing {folder}. Wait for it to end, or use another folder.")
        yield


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    note_progress()


def remove(folder: Path) -> None:
    """Removes a file, or as much of a folder as it can. Of a link to a folder, it removes only the link."""
    if folder.is_symlink() or folder.is_file():
        folder.unlink(missing_ok=True)
        return
    # Deleting a checkpoint of terabytes can take long, so each of its files counts as progress.
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.is_file():
                path.unlink()
                note_progress()
    shutil.rmtree(folder, ignore_errors=True)


def publish(partial: Path, final: Path, make_way: Callable[[], object] = lambda: None) -> None:
    """Gives a finished folder its name, once all that it holds is on the disk.

    Args:
        partial: The folder as it was written.
        final: Its new path.
        make_way: Called just before the rename, to move whatever is at `final`.
    """
    for path in (*partial.rglob("*"), partial):
        sync(path)
    make_way()
    partial.rename(final)
    sync(final.parent)


def new_partial(final: Path) -> Path:
    return final.with_name(f"{final.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")


def partials(folder: Path, pattern: str) -> list[Path]:
    """Returns the private partials of the names that match `pattern`."""
    return list(folder.glob(f"{pattern}.{_ANY_TOKEN}.partial"))


@contextlib.contextmanager
def private_partial(final: Path) -> Iterator[Path]:
    """Yields an unused path beside `final` that no other writer on any host gets, and removes what is left there."""
    clear_partials(final.parent, glob.escape(final.name))
    partial = new_partial(final)
    try:
        yield partial
    finally:
        remove(partial)


def clear_partials(
    folder: Path, pattern: str, idle_seconds: float = _ABANDONED_AFTER_SECONDS, keep: Path | None = None
) -> None:
    """Removes the private partials that dead writers have left.

    Args:
        folder: Where to look.
        pattern: A glob of the final names.
        idle_seconds: Remove only those that nothing has written to for this long. With 0, remove all.
        keep: One to leave alone.
    """
    for partial in partials(folder, pattern):
        if partial == keep:
            continue
        with contextlib.suppress(OSError):
            written = max(path.stat().st_mtime for path in (partial, *partial.rglob("*")))
            if not idle_seconds or time.time() - written > idle_seconds:
                # Once it has another name, a writer that still lives can't publish it with some files gone.
                partial.rename(partial.with_suffix(".deleting"))
    for renamed in folder.glob(f"{pattern}.{_ANY_TOKEN}.deleting"):
        with contextlib.suppress(OSError):
            remove(renamed)


def write_whole(path: Path, text: str) -> None:
    """Replaces a text file atomically: a reader sees all of the old text or all of the new."""
    with private_partial(path) as partial:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
