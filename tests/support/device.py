"""The CPU, as the tests use it: with the real Transformer Engine where the environment has it."""

import importlib.util
import sys

HAS_TE = sys.modules.get("transformer_engine", True) is not None and bool(
    importlib.util.find_spec("transformer_engine")
)


def start_test_device():
    from mcore_qwen35.runtime.device import start_device

    if HAS_TE:
        from tests.support.te_stand_ins import import_transformer_engine, replace_kernels

        import_transformer_engine()
    device = start_device()
    if HAS_TE:
        replace_kernels()
    return device
