import functools
import json

import pytest

from harness.scenarios import merged
from harness.stores import DFLASH, capture, trained


@pytest.fixture(scope="session")
def small(base):
    """A short run of the tiny MoE."""
    return merged(base(), {"train": {"global_batch_size": 4, "micro_batch_size": 2, "check_kernels": False}})


@pytest.fixture(scope="session")
def store(small, tmp_path_factory):
    """It holds what DFlash reads, and so also what the MTP head does. No test may change it."""
    folder = tmp_path_factory.mktemp("store")
    capture(folder, small, DFLASH).succeeded()
    return folder


@pytest.fixture(scope="session")
def run_once(tmp_path_factory):
    """`run_once(*documents)`: the folder of that run, trained and exported once."""
    cached = functools.cache(lambda text: trained(tmp_path_factory.mktemp("run"), json.loads(text)))
    return lambda *documents: cached(json.dumps(merged(*documents), sort_keys=True))
