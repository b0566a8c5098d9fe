"""Imports Megatron and prepares this process for the device that it runs on."""

import contextlib
import ctypes
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import cache

import torch

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.errors import UserError

# Megatron imports these where they are installed, and then uses their CUDA kernels on any device.
_GPU_ONLY_PACKAGES = ("transformer_engine", "apex", "amp_C", "fla", "causal_conv1d")
# transformers imports torchao where it is installed, and that warns as it loads.
_NOISY_LOGGERS = ("megatron", "torch.utils.cpp_extension", "torchao", "torch.utils._pytree")
# The parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@cache
def setup() -> None:
    """Prepares this process for Megatron, and imports it. Without a GPU, this is what lets Megatron run on the CPU.

    Call it before anything imports Megatron. It chooses no GPU, joins no process group, and leaves the loggers, the
    warning filters and the environment as they are.
    """
    if torch.cuda.is_available():
        import_megatron()
        return
    if "megatron.core" in sys.modules and sys.modules.get("transformer_engine"):
        raise UserError(
            "Megatron has already imported Transformer Engine, which needs a GPU, and this process sees none. "
            "Call mcore_qwen35.setup() before Megatron or mcore_qwen35.Bridge is imported."
        )
    _hide(_GPU_ONLY_PACKAGES)
    stand_in_for_gpu(torch.device("cpu"))


@cache
def start_device() -> torch.device:
    """Calls `setup` in a process that is our own, and returns this rank's GPU, else the CPU."""
    silence_upstream()
    if not torch.cuda.is_available():
        setup()
        tune_cpu()
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    gpus = torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if local_ranks > gpus:
        raise UserError(
            f"{local_ranks} ranks run on this node, which has {gpus} GPUs. Lower the parallel sizes, "
            "or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    torch.cuda.set_device(local_rank)
    keep_triton_cache_on_the_node()
    setup()
    return torch.device("cuda", local_rank)


def start_meta(with_transformer_engine: bool) -> None:
    """Prepares to build without memory, on any machine. Call it before anything imports Megatron."""
    silence_upstream()
    hidden = list(_GPU_ONLY_PACKAGES)
    if with_transformer_engine:
        hidden.remove("transformer_engine")
    _hide(hidden)
    stand_in_for_gpu(torch.device("meta"))
    if is_installed("transformer_engine"):
        from mcore_qwen35.compat.no_gpu import pretend_to_transformer_engine

        pretend_to_transformer_engine()


def _hide(packages: Sequence[str]) -> None:
    """Makes importing each package fail, unless it is already imported."""
    for package in packages:
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def stand_in_for_gpu(device: torch.device) -> None:
    """Makes Megatron build and run on `device`, the CPU or meta, wherever it asks for a GPU."""
    import_megatron()
    with quietly():
        from mcore_qwen35.compat.no_gpu import patch_megatron, patch_torch

        patch_torch(device)
        patch_megatron()


def tune_cpu() -> None:
    """Sets up this process's floats, scheduling and allocator to train faster on a CPU."""
    # GDN's decays underflow all the time, and computing with subnormal numbers is many times slower.
    torch.set_flush_denormal(True)
    # gloo's socket thread spins on a lock that the thread it has just preempted holds. Batch threads never preempt.
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # glibc hands every large block back to the kernel, and the next tensor faults its pages in again.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_MAX, 0)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Ignores warnings. Megatron warns of each absent GPU package, as it is imported and as it builds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _import_from_megatron(module: str) -> None:
    try:
        importlib.import_module(f"megatron.{module}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise UserError(
            "megatron-core imports Triton from its release 0.18, even without a GPU, and this build of torch came "
            "with none. Run `pip install triton`."
        ) from None


def silence_upstream() -> None:
    """Drops the messages that every rank would repeat. Only our own commands call it, and never the library."""
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    # Megatron calls collectives by names that torch has deprecated.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"(megatron|torch\.distributed)\.")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"megatron\.")
    warnings.filterwarnings("ignore", message=".*CUDA_DEVICE_MAX_CONNECTIONS")


def import_megatron() -> None:
    """Imports Megatron without its warnings, and applies the patches that every device needs."""
    with quietly():
        for module in ("core", "core.optimizer", "core.models.backends", "core.transformer.multi_token_prediction"):
            _import_from_megatron(module)
        from mcore_qwen35.compat.fp32_parameters import mend_optimizer
        from mcore_qwen35.compat.versions import mend_missing_transformer_engine

    mend_missing_transformer_engine()
    mend_optimizer()


def keep_triton_cache_on_the_node() -> None:
    """Moves Triton's cache out of the home folder, where the ranks of all nodes would write the same files at once."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if "TRITON_HOME" not in os.environ:
        os.environ.setdefault("TRITON_CACHE_DIR", f"{cache_dir()}/triton")
