"""For ms-swift's --external_plugins. Outside its `megatron` commands this imports nothing and does nothing."""

import sys

# The arguments that load a Megatron run's plugins are defined in this package, so it is always imported first.
if "swift.megatron" in sys.modules:
    from mcore_qwen35.integrations import register

    register()
elif __name__.startswith("_swift_external_"):
    # ms-swift runs a plugin once in a process. Forgotten, this one runs again if that process goes on to train.
    sys.modules.pop(__name__, None)
