"""`torchrun -m mcore_qwen35.integrations.ms_swift sft ...` is ms-swift's `megatron sft ...`, with the plugin."""

import os
import runpy
import sys

from mcore_qwen35.integrations import register
from mcore_qwen35.integrations.mcore_bridge.releases import let_ms_swift_import

_COMMANDS = ("pt", "sft", "rlhf", "export")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        print(f"error: name one of ms-swift's megatron commands: {', '.join(_COMMANDS)}.", file=sys.stderr)
        sys.exit(2)
    command = sys.argv.pop(1)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as ms-swift does, before CUDA starts
    let_ms_swift_import()
    import swift.megatron  # noqa: F401

    register()
    runpy.run_module(f"swift.cli._megatron.{command}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
