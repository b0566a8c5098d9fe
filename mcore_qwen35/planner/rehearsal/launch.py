"""Rehearses a job's ranks in a process apart, since the virtual GPU can't be taken out of one again."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from mcore_qwen35.console import progress_bar
from mcore_qwen35.errors import RunError
from mcore_qwen35.planner.rehearsal.record import RankRecord, Request
from mcore_qwen35.planner.virtual_gpu.transfers import find_fault


def rehearse(request: Request) -> list[RankRecord]:
    """Returns each rank's record, once their transfers are known to match."""
    run, ranks = request.run, request.pipeline_ranks
    passes = len(ranks) * sum(request.steps) * run.placement.layout.vp_size
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "RANK": "1", "LOCAL_RANK": "0"}
    with tempfile.TemporaryDirectory() as name, progress_bar("Rehearsing", passes) as advance:
        (folder := Path(name)).joinpath("request").write_bytes(pickle.dumps(request))
        words = [sys.executable, "-m", "mcore_qwen35.planner.rehearsal.worker", name]
        with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as worker:
            while worker.stdout and worker.stdout.read(1):
                advance(1)
        outcomes = {rank: pickle.loads(path.read_bytes()) for rank in ranks if (path := folder / str(rank)).exists()}
    for rank in ranks:
        if not isinstance(outcome := outcomes.get(rank), RankRecord):
            raise outcome or RunError(
                f"The rehearsal of pipeline rank {rank} ended early. This machine may be short of memory."
            )
    each = run.sizes.world // run.sizes.pp
    events = {rank * each: outcomes[rank].events for rank in ranks}
    if fault := find_fault(events, {rank * each: f"pipeline rank {rank}" for rank in ranks}):
        raise RunError(f"The ranks' transfers don't match. {fault}")
    return [outcomes[rank] for rank in ranks]
