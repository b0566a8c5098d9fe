"""The process that holds the hollow GPU. It forks once for each rank, so that none sees what another left behind.

`python -m mcore_qwen35.planner.rehearsal.worker FOLDER` reads a request there.
It leaves each rank's record or failure.
"""

import gc
import logging
import multiprocessing.connection
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mcore_qwen35.compat.device import start_device
from mcore_qwen35.errors import RunError
from mcore_qwen35.planner.rehearsal.record import Request
from mcore_qwen35.planner.virtual_gpu.virtual_gpu import plug_in
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.run import Run

_MOST_AT_ONCE = 4


def start_hollow_gpu(run: Run) -> None:
    """Plugs in the virtual GPU without values, and sets it up as `run` would find a real one."""
    if run.config.model.backend == "torch":
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    set_cuda_environment(run.config)
    warnings.filterwarnings("ignore", ".*NCCL support is not compiled")
    logging.getLogger("fla").setLevel(logging.ERROR)  # It advises on the GPU that it takes this for.
    torch.set_num_threads(1)
    plug_in(has_values=False)
    start_device()
    from mcore_qwen35.planner.rehearsal.fused_kernels import provide_fused_kernels

    provide_fused_kernels()


def main(folder: Path) -> None:
    request: Request = pickle.loads((folder / "request").read_bytes())
    # Standard output is kept for the progress bytes. Whatever is printed goes to standard error.
    progress = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    start_hollow_gpu(request.run)
    from mcore_qwen35.planner.rehearsal.rank import rehearse_rank

    gc.freeze()

    def rehearse(rank: int) -> None:
        outcome: object
        try:
            outcome = rehearse_rank(request, rank, lambda: os.write(progress, b"."))
        except RunError as error:
            outcome = error
        except Exception:
            outcome = RunError(f"Pipeline rank {rank} failed in the rehearsal:\n{traceback.format_exc()}")
        (folder / str(rank)).write_bytes(pickle.dumps(outcome))
        os._exit(1 if isinstance(outcome, RunError) else 0)

    _fork_for_each(request.pipeline_ranks, rehearse)


def _fork_for_each(ranks: Sequence[int], rehearse: Callable[[int], None]) -> None:
    """Runs a few ranks at a time, and starts no more once one has failed."""
    most_at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    running: dict[object, multiprocessing.process.BaseProcess] = {}
    waiting = list(ranks)
    while waiting or running:
        while waiting and len(running) < most_at_once:
            rank = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(target=rehearse, args=(rank,))
            process.start()
            running[process.sentinel] = process
        for sentinel in multiprocessing.connection.wait([process.sentinel for process in running.values()]):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode:
                waiting.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
