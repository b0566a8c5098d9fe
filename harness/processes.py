"""Runs Python in a new process, with no imports shared."""

import os
import subprocess
import sys
import tempfile


def run_process(*words: object, **environment: str) -> tuple[str, int]:
    """A Python process's output, and the peak resident bytes of it or its largest child."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], stdout=out, stderr=err, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        out.seek(0), err.seek(0)
        if status:
            raise RuntimeError(err.read()[-3000:])
        return out.read(), usage.ru_maxrss * 1024
