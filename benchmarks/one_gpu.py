"""`python -m benchmarks.one_gpu COMMAND ...` runs a command whose ranks all share the first GPU.

NCCL refuses two ranks of one host on one GPU. So each rank claims a host of its own, and they talk over loopback. That
runs NCCL and its streams for real, but not NVLink, and at no speed worth measuring.
"""

import os

from mcore_qwen35.cli.main import main
from mcore_qwen35.runtime import launch

if __name__ == "__main__":
    launch.ENTRY_POINT[:] = ["benchmarks.one_gpu"]
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_HOSTID=f"rank{launch.global_rank()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    main()
