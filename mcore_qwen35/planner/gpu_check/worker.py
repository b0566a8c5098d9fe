"""`python -m mcore_qwen35.planner.gpu_check.worker PLACE WORDS...` runs one of our commands, or a task, in a `Place`.

The words of a task are `task MODULE ARGUMENTS.json RESULT.json RANKS`. It calls the module's `run_task`.
"""

import importlib
import json
import os
import sys
from pathlib import Path

from mcore_qwen35.cli.main import exit_with, run_command
from mcore_qwen35.compat.processes import die_with_parent
from mcore_qwen35.console import global_rank, launched_ranks
from mcore_qwen35.trainer.runtime import launch
from mcore_qwen35.trainer.runtime.failures.causes import report_failure


def _share_the_first_gpu() -> None:
    """NCCL refuses two ranks of one host on one GPU. So each rank claims a host of its own, and they use loopback.

    That runs NCCL and its streams for real, but not NVLink, and at no speed worth measuring.
    """
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_HOSTID=f"rank{global_rank()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")


def _plug_in_the_virtual_gpu(words: list[str]) -> None:
    from mcore_qwen35.planner.virtual_gpu.virtual_gpu import plug_in

    # In Triton's interpreter, flash-linear-attention would take hours over a whole model.
    if words[:2] != ["task", "kernels"]:
        sys.modules["fla"] = None  # type: ignore[assignment]
    plug_in()


def _run_task(words: list[str]) -> int:
    _, module, arguments, result, ranks = words
    if int(ranks) > 1 and not launched_ranks():
        return launch.run_command_on_ranks(words, int(ranks))
    task = importlib.import_module(f"mcore_qwen35.planner.gpu_check.{module}")
    found = task.run_task(**json.loads(Path(arguments).read_text()))
    if global_rank() == 0:
        Path(result).write_text(json.dumps(found))
    return 0


def main() -> int:
    die_with_parent()
    place, *words = sys.argv[1:]
    launch.ENTRY_POINT[:] = ["mcore_qwen35.planner.gpu_check.worker", place]
    if place == "shared gpu":
        _share_the_first_gpu()
    if place == "virtual gpu":
        _plug_in_the_virtual_gpu(words)
    if words[0] != "task":
        return run_command(words)
    try:
        return _run_task(words)
    except Exception as error:
        return report_failure(error)


if __name__ == "__main__":
    exit_with(main())
