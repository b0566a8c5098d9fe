"""Folders that are built once, by whichever process comes first, and then only read."""

import errno
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from mcore_qwen35.config.run import Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.files import lock, publish

# Part of a cache's name. Raise it when the same file would give other tokens, or the cache's files change.
CACHE_VERSION = 3


def digest_of(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def cache_root(run: Run) -> Path:
    return run.config.data.cache_dir or run.output_dir / "cache"


def cached(root: Path, identity: object, build: Callable[[Path], None]) -> Path:
    """The folder for `identity`, which `build` fills if it is absent. Other processes wait for that."""
    folder = root / digest_of(CACHE_VERSION, identity)[:20]
    if folder.exists():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as guard:
            lock(guard, wait=True)
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                try:
                    build(partial)
                    publish(partial, folder)
                except OSError as error:
                    # NFS may go on saying that a folder is absent after another node has published it.
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Can't write the data cache in {root}: {error.strerror or error}.") from None
    return folder
