"""`python -m benchmarks.one_gpu COMMAND ...` runs a command, or a script, whose ranks all share the first GPU.

NCCL refuses two ranks of one host on one GPU. So each rank claims a host of its own, and they talk over loopback. That
runs NCCL and its streams for real, but not NVLink, and at no speed worth measuring.
"""

import os
import runpy
import sys

from mcore_qwen35.cli.main import main
from mcore_qwen35.runtime import launch

if __name__ == "__main__":
    launch.ENTRY_POINT[:] = ["benchmarks.one_gpu"]
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_HOSTID=f"rank{launch.global_rank()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    if sys.argv[1].endswith(".py"):
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        main()
