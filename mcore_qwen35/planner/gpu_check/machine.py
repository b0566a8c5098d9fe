"""Where the check runs, and what that place can run."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import torch

from mcore_qwen35 import __version__
from mcore_qwen35.compat.packages import Backend, has_apex, is_installed
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.kernel_check.comparison import package_versions

Place = Literal["gpu", "shared gpu", "virtual gpu", "cpu"]
_RANKS_WITHOUT_A_GPU = 2
_MOST_JOBS = 8
_CORES_FOR_A_JOB = 2
_GPU_BYTES_FOR_A_JOB = 9 * 2**30


@dataclass(frozen=True)
class Machine:
    place: Place
    device_name: str
    ranks: int  # the most that a case may start
    has_transformer_engine: bool = False
    has_deep_ep: bool = False
    has_fp8: bool = False
    gpu_bytes: int | None = None
    has_flash_linear: bool = False

    @property
    def is_real_gpu(self) -> bool:
        return self.place in ("gpu", "shared gpu")

    @property
    def default_backend(self) -> Backend:
        return "transformer_engine" if self.has_transformer_engine else "torch"

    def why_no_transformer_engine(self) -> str | None:
        if self.has_transformer_engine:
            return None
        return "Transformer Engine needs a GPU" if self.place == "cpu" else "Transformer Engine is not installed"

    def why_too_few_ranks(self, ranks: int) -> str | None:
        if ranks <= self.ranks:
            return None
        if self.place == "gpu":
            return f"it needs {ranks} GPUs, and this node has {self.ranks} (or pass --share {ranks})"
        return f"it needs {ranks} ranks, and this check has {self.ranks}"


def find_machine(cpu: bool, virtual: bool, share: int | None) -> Machine:
    """Takes the command's options of these names."""
    if cpu:
        return Machine("cpu", "CPU", _RANKS_WITHOUT_A_GPU)
    has_te = is_installed("transformer_engine")
    has_flash_linear = is_installed("fla")
    if virtual:
        return Machine(
            "virtual gpu",
            "virtual GPU",
            _RANKS_WITHOUT_A_GPU,
            has_te,
            has_deep_ep=True,
            has_fp8=True,
            has_flash_linear=has_flash_linear,
        )
    if not torch.cuda.is_available():
        raise UserError("torch sees no GPU. --cpu runs the check without one, and --virtual on the virtual GPU.")
    card = torch.cuda.get_device_properties(0)
    return Machine(
        "shared gpu" if share else "gpu",
        f"{card.name}, shared" if share else card.name,
        share or torch.cuda.device_count(),
        has_te,
        has_deep_ep=is_installed("deep_ep") and not share,
        has_fp8=(card.major, card.minor) >= (8, 9),
        gpu_bytes=card.total_memory,
        has_flash_linear=has_flash_linear,
    )


def default_jobs(machine: Machine) -> int:
    """A case on a GPU spends most of its time importing and compiling, so several can share the GPU."""
    if not machine.gpu_bytes or _takes_one_process():
        return 1
    most_for_the_cores = len(os.sched_getaffinity(0)) // _CORES_FOR_A_JOB
    most_for_the_memory = machine.gpu_bytes // _GPU_BYTES_FOR_A_JOB
    return max(1, min(_MOST_JOBS, most_for_the_cores, most_for_the_memory))


def _takes_one_process() -> bool:
    """Some clusters put their GPUs in the compute mode Exclusive_Process."""
    if not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    return "Exclusive" in subprocess.run(query, capture_output=True, text=True).stdout


def versions() -> dict[str, Any]:
    return {
        "mcore-qwen35": __version__,
        "python": platform.python_version(),
        **package_versions(),
        "transformers": version("transformers"),
        "has_apex": has_apex(),
    }
