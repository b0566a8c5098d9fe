import importlib

import pytest

from mcore_qwen35.compat import device
from mcore_qwen35.errors import UserError


@pytest.mark.parametrize(("absent", "raised"), [("triton", UserError), ("another", ModuleNotFoundError)])
def test_a_megatron_that_lacks_triton_gives_one_message(monkeypatch, absent, raised):
    def fail(name):
        raise ModuleNotFoundError(f"No module named {absent!r}", name=absent)

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(raised, match=absent):
        device.import_megatron()
