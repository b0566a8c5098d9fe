import functools

import pytest

from harness import tiny
from tests.integrations.families import FAMILIES


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)`: its folder."""
    return functools.cache(lambda family: tiny.write_checkpoint(tmp_path_factory.mktemp(family), *FAMILIES[family]()))
