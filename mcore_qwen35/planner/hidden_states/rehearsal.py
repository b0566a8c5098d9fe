"""`capture --rehearse`: counts a rank's peak memory in a separate process, which holds the hollow GPU."""

import os
import pickle
import subprocess
import sys

from mcore_qwen35.console import note, say
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.hidden_states.costs import device_bytes
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.remedies import in_units, limit_in_words
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.hidden_states.sizes import Capture


def rehearse_capture(job: Run, wave_tokens: int | None) -> None:
    """Says what a rank would hold, and raises a `UserError` if that is too much for the config's device."""
    capture = Capture.of(job)
    wave_tokens = wave_tokens or capture.wave_tokens(device_bytes(capture))
    note(f"Rehearsing {job.architecture.num_layers} layers on the virtual GPU, which is no GPU")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}
    command = [sys.executable, "-m", "mcore_qwen35.planner.hidden_states.worker"]
    worker = subprocess.run(
        command, input=pickle.dumps((capture, wave_tokens)), stdout=subprocess.PIPE, env=environment
    )
    if worker.returncode:
        raise RunError("The rehearsal of the capture ended early. This machine may be short of memory.")
    outcome = pickle.loads(worker.stdout)
    if isinstance(outcome, RunError):
        raise outcome
    backend, peak_bytes = outcome

    planner = Planner(job, costs_for_any_sizes(None, job.config.cluster.device, Rows())(job))
    counted = (
        f"With the {backend} backend, a rank peaks at {in_units(peak_bytes)}, of which the states of a wave of "
        f"{wave_tokens:,} tokens take {in_units(wave_tokens * capture.state_bytes)}"
    )
    if peak_bytes > planner.limit:
        raise UserError(
            f"The capture doesn't fit. {counted}. That is above {limit_in_words(planner)}. Lower --wave-tokens."
        )
    say(f"The capture fits. {counted}. That is under {limit_in_words(planner)}.")
