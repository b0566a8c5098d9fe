"""Starts workers, so that a crash, a hang or a kill ends one case and no other."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

import mcore_qwen35
from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.gpu_check.machine import Place

_SHOWN_CHARACTERS = 4000
_MOST_THREADS = 8


class WorkerError(Exception):
    """A worker that ended badly. The message says how, and holds the end of its output."""


class RefusedError(WorkerError):
    """A worker that refused its settings. The message is its reason."""


class Launcher:
    """Several threads may use one launcher."""

    def __init__(self, place: Place, scratch: Path, timeout_seconds: float, jobs: int) -> None:
        self.place = place
        self.scratch = scratch
        self._timeout_seconds = timeout_seconds
        self._jobs = jobs
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False
        # Cases that share a GPU disturb each other's tuning, whose choices Triton stores. No job may inherit those.
        cache_root = Path(os.environ.get("TRITON_CACHE_DIR") or tempfile.gettempdir())
        self._triton_cache = str(cache_root / f"gpu-check-{os.getuid()}")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def command(self, name: str, config: dict[str, Any], on_cpu: bool = False) -> None:
        """Runs one of our commands, such as `train`, which starts its own ranks."""
        path = self.new_folder() / "run.yaml"
        path.write_text(yaml.safe_dump(config))
        self._run([name, str(path)], on_cpu, self._timeout_seconds)

    def task(
        self, module: str, arguments: dict[str, Any], ranks: int = 1, on_cpu: bool = False, timeouts: int = 1
    ) -> Any:
        """Calls a module's `run_task` on workers, and returns rank 0's result.

        Args:
            module: Its name inside this package, such as `own_model.ours`.
            arguments: The keyword arguments of `run_task`. They and the result travel as JSON.
            ranks: How many ranks call it.
            on_cpu: Run on the CPU, wherever the other cases run.
            timeouts: The time that it may take, as a multiple of the launcher's timeout.
        """
        folder = self.new_folder()
        arguments_file = folder / "arguments.json"
        result_file = folder / "result.json"
        arguments_file.write_text(json.dumps(arguments))
        words = ["task", module, str(arguments_file), str(result_file), str(ranks)]
        self._run(words, on_cpu, timeouts * self._timeout_seconds)
        return json.loads(result_file.read_text())

    def stop(self) -> None:
        """Ends the running workers, whose ranks die with them, and starts no more."""
        self._is_stopped = True
        for process in list(self._running):
            process.kill()

    def _run(self, words: list[str], on_cpu: bool, timeout_seconds: float) -> None:
        if self._is_stopped:
            raise WorkerError("The check was interrupted.")
        place = "cpu" if on_cpu else self.place
        # A worker imports this copy of the package, though the working directory may be a clone with another.
        is_here = Path(mcore_qwen35.__file__).resolve().parents[1] == Path.cwd()
        python = [sys.executable] if is_here else [sys.executable, "-P"]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [*python, "-m", "mcore_qwen35.planner.gpu_check.worker", place, *words],
                env=self._environment(place),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,  # Ctrl-C reaches us alone.
            )
            ending = self._wait(process, timeout_seconds)
            log.seek(0)
            output = log.read().strip()
        if process.returncode == UserError.exit_status and "error: " in output:
            raise RefusedError(output.partition("error: ")[2])
        if ending:
            raise WorkerError(f"{ending} Its output ends:\n{output[-_SHOWN_CHARACTERS:]}")

    def _wait(self, process: "subprocess.Popen[bytes]", timeout_seconds: float) -> str | None:
        """Returns how the worker ended, if that was badly."""
        self._running.add(process)
        try:
            status = process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            return f"It was still running after {timeout_seconds:.0f} s, and was ended. --timeout gives it longer."
        finally:
            self._running.discard(process)
        if status < 0:
            return f"It was ended by {signal.Signals(-status).name}."
        return f"It exited with status {status}." if status else None

    def _environment(self, place: Place) -> dict[str, str]:
        environment = dict(os.environ)
        # TF32 would keep only 10 bits in an fp32 GEMM. NVIDIA's containers turn it on.
        environment.update(NVIDIA_TF32_OVERRIDE="0", TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0")
        if place in ("cpu", "virtual gpu"):
            environment["CUDA_VISIBLE_DEVICES"] = ""
        else:
            environment["TRITON_CACHE_DIR"] = self._triton_cache
        if self._jobs > 1:
            cores_per_job = len(os.sched_getaffinity(0)) // self._jobs
            environment["OMP_NUM_THREADS"] = str(max(1, min(_MOST_THREADS, cores_per_job)))
        return environment
