"""Rehearses a job's ranks in a separate process, since the virtual GPU can't be unplugged from a process."""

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
    """Returns the record of each of the requested pipeline ranks, once their transfers are known to match."""
    outcomes = _run_worker(request)
    records = []
    for rank in request.pipeline_ranks:
        if rank not in outcomes:
            raise RunError(f"The rehearsal of pipeline rank {rank} ended early. This machine may be short of memory.")
        outcome = outcomes[rank]
        if not isinstance(outcome, RankRecord):
            raise outcome
        records.append(outcome)
    _check_transfers(records, request.run.sizes.world // request.run.sizes.pp)
    return records


def _run_worker(request: Request) -> dict[int, RankRecord | RunError]:
    """Returns what the worker left for each pipeline rank that it finished."""
    forward_passes = len(request.pipeline_ranks) * sum(request.steps) * request.run.placement.layout.vp_size
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "RANK": "1", "LOCAL_RANK": "0"}
    outcomes = {}
    with tempfile.TemporaryDirectory() as name, progress_bar("Rehearsing", forward_passes) as advance:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps(request))
        command = [sys.executable, "-m", "mcore_qwen35.planner.rehearsal.worker", name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as worker:
            while worker.stdout and worker.stdout.read(1):  # It writes a byte after each forward pass.
                advance(1)
        for rank in request.pipeline_ranks:
            path = folder / str(rank)
            if path.exists():
                outcomes[rank] = pickle.loads(path.read_bytes())
    return outcomes


def _check_transfers(records: list[RankRecord], processes_per_pipeline_rank: int) -> None:
    events = {}
    names = {}
    for record in records:
        global_rank = record.pipeline_rank * processes_per_pipeline_rank
        events[global_rank] = record.events
        names[global_rank] = f"pipeline rank {record.pipeline_rank}"
    fault = find_fault(events, names)
    if fault:
        raise RunError(f"The ranks' transfers don't match. {fault}")
