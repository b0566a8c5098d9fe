"""What a predicted step comes to: tokens a second, MFU, and the hours of the whole run."""

from dataclasses import dataclass

from mcore_qwen35.planner.costs.constants import STEP_RANGE
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.step.flops import step_flops

_HOUR = 3600


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    mfu: float | None  # if the device's FLOP rate is known
    gpu_hours_per_billion_tokens: float
    iterations: int | None  # unless the run's length depends on its data
    hours: float | None  # of those iterations' steps, without start-up, validation and saves
    gpu_hours: float | None
    time_range: tuple[float, float] | None  # multiples of any predicted time, if the costs are estimates


def model_flops(run: Run, rows: Rows) -> float:
    """Returns the FLOPs of a step, as the `mfu` that `train` logs counts them."""
    sequences = run.sizes.global_batch
    tokens = sequences * run.config.data.seq_length
    supervised = round(tokens * rows.supervised)
    draft_targets = [supervised] * run.placement.mtp_steps
    if run.standalone:
        draft_targets = [round(run.standalone.work(sequences, tokens, supervised).projected_rows)]
    return step_flops(run.description, sequences, tokens, Workload.of(run, rows).context, [supervised, *draft_targets])


def _iterations(run: Run) -> int | None:
    if run.config.train.epochs:
        return None
    return run.with_length(sequences=0).train_iters


def _sequences(run: Run, iterations: int) -> int:
    """Returns the sequences that so many steps read. Those of a ramp-up read fewer."""
    sizes = run.sizes
    consumed = 0
    while iterations and sizes.after(consumed).global_batch < sizes.global_batch:
        consumed += sizes.after(consumed).global_batch
        iterations -= 1
    return consumed + iterations * sizes.global_batch


def throughput_of(planner: Planner, prediction: Prediction) -> Throughput:
    run = planner.run
    costs = planner.pricing.costs
    gpus = run.sizes.world
    seconds = prediction.step_seconds
    tokens_per_second = run.sizes.global_batch * run.config.data.seq_length / seconds
    mfu = None
    if costs.peak_tflops:
        mfu = model_flops(run, costs.work.rows) / (seconds * gpus * costs.peak_tflops * 1e12)
    iterations = _iterations(run)
    hours = None
    if iterations is not None:  # A ramp-up's small steps are taken to run at the full batch's tokens/s.
        hours = _sequences(run, iterations) / run.sizes.global_batch * seconds / _HOUR
    return Throughput(
        tokens_per_second=tokens_per_second,
        mfu=mfu,
        gpu_hours_per_billion_tokens=gpus * 1e9 / tokens_per_second / _HOUR,
        iterations=iterations,
        hours=hours,
        gpu_hours=None if hours is None else gpus * hours,
        time_range=STEP_RANGE if costs.source == "estimated" else None,
    )
