"""Folders that are built once, by whichever process comes first, and then only read."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.checksums import seal, why_damaged
from mcore_qwen35.trainer.runtime.privacy import keep_as_private
from mcore_qwen35.weights.files import clear_partials, lock, private_partial, publish

# Part of a cache's name. Raise it when the cache's files change.
CACHE_VERSION = 3
_NAME_LENGTH = 20
_ANY_NAME = "[0-9a-f]" * _NAME_LENGTH  # a glob


def digest_of(*values: object) -> str:
    """Hashes the values' `repr`. Caches and checkpoints store the result, so types and order are part of the format."""
    return hashlib.sha256(repr(values).encode()).hexdigest()


def folder_for(root: Path, identity: object) -> Path:
    return root / digest_of(CACHE_VERSION, identity)[:_NAME_LENGTH]


def cached(
    root: Path,
    identity: object,
    build: Callable[[Path], None],
    sources: Sequence[Path],
    find_damage: Callable[[Path], str | None] = why_damaged,
) -> Path:
    """Returns the cache folder for `identity`, and builds it first if it is absent or damaged.

    Any number of processes may build at once. Each has its own folder, and all use the first that is finished.

    Args:
        root: Holds the caches.
        identity: Everything that the contents depend on. The folder is named for its digest.
        build: Fills an empty folder.
        sources: The files that it is built from. The cache is kept as private as they are.
        find_damage: Says what is wrong with an existing folder, if anything.
    """
    folder = folder_for(root, identity)
    try:
        clear_partials(root, _ANY_NAME)
        if not _is_whole(folder, find_damage):
            root.mkdir(parents=True, exist_ok=True)
            with _taking_turns(folder.with_suffix(".lock")):
                if _is_published(folder):
                    _remove_if_damaged(folder, find_damage)
                if not _is_published(folder):
                    _build_and_publish(folder, build, sources)
        with contextlib.suppress(OSError):  # An earlier release may have made it, or another user.
            keep_as_private(folder, sources)
        clear_partials(root, folder.name, idle_seconds=0)  # their writers are dead, or have lost the race
    except OSError as error:
        raise UserError(f"Can't write the data cache in {root}: {error.strerror or error}.") from None
    return folder


def _remove_if_damaged(folder: Path, find_damage: Callable[[Path], str | None]) -> None:
    damage = find_damage(folder)
    if not damage:
        return
    note(f"warning: the data cache {folder} is damaged ({damage}), so it is built again.", on_any_rank=True)
    # The rename removes the folder in one step. Its files are deleted as the block ends.
    with private_partial(folder) as doomed, contextlib.suppress(FileNotFoundError):
        folder.rename(doomed)


def _is_whole(folder: Path, find_damage: Callable[[Path], str | None]) -> bool:
    """Another process may take a damaged folder away while it is looked at."""
    with contextlib.suppress(FileNotFoundError):
        return folder.exists() and not find_damage(folder) and folder.exists()
    return False


@contextlib.contextmanager
def _taking_turns(lock_file: Path) -> Iterator[None]:
    """The lock only saves duplicate work, so it does no harm if it is local to a node or can't be taken."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, UserError):
            lock(held.enter_context(lock_file.open("a")), wait=True)
        yield


def _build_and_publish(folder: Path, build: Callable[[Path], None], sources: Sequence[Path]) -> None:
    with private_partial(folder) as partial:
        partial.mkdir()
        try:
            keep_as_private(partial, sources)
            build(partial)
            seal(partial)
            for file in partial.iterdir():
                file.chmod(file.stat().st_mode & partial.stat().st_mode)
            publish(partial, folder)
        except OSError:
            # The winner's folder refuses the rename, or the winner has cleared this one away.
            if not _is_published(folder):
                raise


def _is_published(folder: Path) -> bool:
    """NFS may go on saying that a name is absent after another node has made it, until its parent is listed."""
    return folder in folder.parent.iterdir()
