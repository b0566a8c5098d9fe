"""The ranks' device: the virtual GPU where Transformer Engine is installed or VIRTUAL_GPU is 1, else the CPU."""

import importlib.metadata
import importlib.util
import os
import sys

HAS_TE = sys.modules.get("transformer_engine", True) is not None and bool(
    importlib.util.find_spec("transformer_engine")
)
MEGATRON = tuple(map(int, importlib.metadata.version("megatron-core").split(".")[:2]))
TE = tuple(map(int, importlib.metadata.version("transformer-engine").split(".")[:2])) if HAS_TE else ()
ON_VIRTUAL_GPU = HAS_TE or os.environ.get("VIRTUAL_GPU") == "1"


def start_test_device():
    from mcore_qwen35.compat.device import start_device

    if ON_VIRTUAL_GPU:
        from mcore_qwen35.planner.virtual_gpu.virtual_gpu import plug_in

        plug_in()
    return start_device()


def pretend_to_have_transformer_engine(version):
    """On a rank: from now on Megatron's version tests find this release."""
    from megatron.core import utils
    from packaging.version import Version

    utils.get_te_version = lambda: Version(version)


def hide(*packages):
    """On a rank: from now on our code finds these packages absent."""
    sys.modules.update(dict.fromkeys(packages))
