"""For ms-swift's --external_plugins, which runs it before Megatron starts."""

from importlib.util import find_spec

from mcore_qwen35.integrations import register

# A checkpoint remembers its plugins, so `swift infer` runs this too, perhaps on a machine without Megatron.
if find_spec("mcore_bridge"):
    register()
