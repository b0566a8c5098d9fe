import functools
import importlib.util

import pytest

from harness import tiny
from mcore_qwen35.planner.gpu_check.reference import keep_transformers_off_the_gpu_kernels
from tests.integrations.families import FAMILIES


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)`: its folder."""
    return functools.cache(lambda family: tiny.write_checkpoint(tmp_path_factory.mktemp(family), *FAMILIES[family]()))


@pytest.fixture(scope="session", autouse=True)
def transformers_without_gpu_kernels():
    """The hosts' older transformers takes flash-linear-attention as it is imported, even for tensors on the CPU."""
    if importlib.util.find_spec("swift") or importlib.util.find_spec("verl"):
        keep_transformers_off_the_gpu_kernels()
