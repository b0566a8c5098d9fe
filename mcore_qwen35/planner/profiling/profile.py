"""Measures each part on every rank at once, and gives all ranks the same figures."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist

from mcore_qwen35.compat.versions import reset_router_loss_scale, take_router_losses
from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.shapes import MTP_BLOCKS, flops_per_token
from mcore_qwen35.planner.costs.estimates import Estimator
from mcore_qwen35.planner.costs.measurements import Links, Measurements
from mcore_qwen35.planner.costs.parts import Cost, Part, all_reduce_traffic, parts_of
from mcore_qwen35.planner.costs.state import block_parameters
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.profiling.place import device_memory, device_name, run_to_measure
from mcore_qwen35.planner.profiling.probe import Probe
from mcore_qwen35.planner.remedies import in_units
from mcore_qwen35.trainer.config.cluster_section import DEVICES
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.groups import join_world, temporary_groups
from mcore_qwen35.trainer.megatron_config import attention_kernel_of
from mcore_qwen35.trainer.runtime.clock import Clock
from mcore_qwen35.trainer.settings import megatron_settings
from mcore_qwen35.trainer.step.optimizer import build_optimizer

MAX_ROUND_SECONDS = 120
_ROUNDS = (3, 15)  # the fewest and the most
_SECONDS = 6  # that the rounds aim to fill
_MOST_UPDATED = 2**28  # parameters in a part whose optimizer step is timed
_REDUCED_BYTES = 2**24


class _TimedUpdate(NamedTuple):
    parameters: int
    seconds_each: float


def profile(run: Run, rows: Rows, device: torch.device) -> Measurements:
    """Measures the parts of the run's model on sequences like `rows`.

    All ranks call it. It leaves no process group behind but the world's.
    """
    join_world(device, run.config.cluster.distributed_timeout_minutes)
    ranks = dist.get_world_size()
    pipeline_stride = max(1, ranks // max(2, run.sizes.pp))
    run = run_to_measure(run, ranks)
    settings = megatron_settings(run, device.type)
    attention_kernel_of(run, settings.transformer, device)
    work = Workload.of(run, rows).model_copy(update={"backend": settings.backend})
    memory = int(_over_ranks([device_memory(device)], device, dist.ReduceOp.MIN)[0])
    batches = _batches(work, device, memory)
    note(f"Measuring one layer of each kind on {device_name(device)}")
    parts: dict[Part, Cost] = {}
    updates: list[_TimedUpdate] = []
    reset_router_loss_scale(device)
    with temporary_groups(run):
        for batch in batches:
            costs, update = _measure(run, work, batch, device)
            parts |= costs
            if update:
                updates.append(update)
            gc.collect()  # DDP's hooks and its parameters refer to each other
    take_router_losses()
    return Measurements(
        device=device_name(device),
        on_gpu=device.type == "cuda",
        memory_bytes=memory,
        ranks=ranks,
        work=work,
        parts=parts,
        update=max(updates).seconds_each if updates else 0.0,
        links=_links(work.state_bytes, pipeline_stride, device) if ranks > 1 else None,
    )


def _batches(work: Workload, device: torch.device, memory: int) -> list[list[Part]]:
    """Returns the groups of parts that are built at the same time, and refuses a model that is too large to measure.

    Parts that take turns meet the same drift in the machine's speed, so they are all in one group if they fit.
    """
    parts = parts_of(work)
    estimator = Estimator(work, DEVICES["h100"], on_gpu=device.type == "cuda")
    activations = max(cost.kept + cost.workspace for cost in map(estimator.part, parts))
    layer_size = sum(held.size for block in MTP_BLOCKS for held in block_parameters(work, block))
    largest_part = (layer_size + work.table_size) * (work.itemsize + 4)  # its weights and fp32 gradients
    needed = activations + largest_part
    remedy = "Measure on the device that will train, or plan from estimates."
    if needed > memory:
        raise UserError(f"Measuring needs about {in_units(needed)}, and a rank here has {in_units(memory)}. {remedy}")

    side = 512
    square = torch.ones(side, side, dtype=getattr(torch, work.dtype), device=device)
    gemm_flops = 2 * side**3
    gemm_seconds = _seconds(lambda: square @ square, device)
    round_flops = 2 * flops_per_token(work.model, work.context) * work.tokens / work.tp
    round_seconds = round_flops / gemm_flops * gemm_seconds
    if round_seconds > MAX_ROUND_SECONDS and device.type == "cpu":
        raise UserError(
            f"A round of measuring would take {round_seconds:,.0f} s here; the limit is {MAX_ROUND_SECONDS}. {remedy}"
        )
    if activations + 5 * largest_part < memory / 2:
        return [parts]
    return [[part] for part in parts]


def _measure(
    run: Run, work: Workload, parts: Sequence[Part], device: torch.device
) -> tuple[dict[Part, Cost], _TimedUpdate | None]:
    """Returns the parts' costs, and the optimizer's step for the largest of them that isn't too large for one."""
    probes = [Probe(run, work, part, device) for part in parts]
    for probe in probes:
        probe.seconds()  # kernels are compiled and buffers made
    sizes = [probe.bytes() for probe in probes]

    # The first round tells how many there is time for.
    started = time.perf_counter()
    rounds = [[probe.seconds() for probe in probes]]
    (round_seconds,) = _over_ranks([time.perf_counter() - started], device)
    budget = _SECONDS * len(parts) / len(parts_of(work))
    fewest, most = _ROUNDS
    count = min(max(round(budget / round_seconds), fewest), most)
    for _ in range(count - 1):
        rounds.append([probe.seconds() for probe in probes])

    costs = {}
    for index, part in enumerate(parts):
        forward_times, backward_times = zip(*(times[index] for times in rounds), strict=True)
        figures = [statistics.median(forward_times), statistics.median(backward_times), *sizes[index]]
        costs[part] = Cost(*_over_ranks(figures, device))

    updatable = [probe for probe in probes if 0 < probe.trained <= _MOST_UPDATED]
    if not updatable:
        return costs, None
    largest = sorted(updatable, key=lambda probe: probe.trained)[-1]
    return costs, _TimedUpdate(largest.trained, _update_seconds(largest) / largest.trained)


def _update_seconds(probe: Probe) -> float:
    optimizer = build_optimizer(probe.settings.optimizer, [probe.ddp])

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()
        probe.ddp.zero_grad_buffer()

    return _seconds(update, probe.device)


def _links(size: int, stride: int, device: torch.device) -> Links:
    """Times an all-reduce, and `size` bytes there and back between ranks `stride` apart, as pipeline neighbours are."""
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    sends_first = rank // stride % 2 == 0
    peer = rank + stride if sends_first else rank - stride
    state = torch.zeros(size, dtype=torch.uint8, device=device)

    def there_and_back() -> None:
        if peer >= ranks:
            return
        if sends_first:
            dist.send(state, peer)
            dist.recv(state, peer)
        else:
            dist.recv(state, peer)
            dist.send(state, peer)

    gradients = torch.zeros(_REDUCED_BYTES // 4, device=device)
    all_reduce_seconds = _seconds(lambda: dist.all_reduce(gradients), device)
    round_trip_seconds = _seconds(there_and_back, device, dist.ReduceOp.MAX)
    return Links(
        send=round_trip_seconds / (2 * size),
        all_reduce=all_reduce_seconds / all_reduce_traffic(ranks) / _REDUCED_BYTES,
    )


def _seconds(call: Callable[[], object], device: torch.device, op: dist.ReduceOp.RedOpType | None = None) -> float:
    """Returns the median time of five calls after a first, reduced over the ranks."""
    call()
    clock = Clock(device)
    marks = [clock.mark()]
    for _ in range(5):
        call()
        marks.append(clock.mark())
    durations = [end - start for start, end in pairwise(clock.seconds(marks))]
    return _over_ranks([statistics.median(durations)], device, op)[0]


def _over_ranks(
    values: Sequence[float], device: torch.device, op: dist.ReduceOp.RedOpType | None = None
) -> list[float]:
    """Reduces the values, by default to their mean."""
    reduced = torch.tensor(values, dtype=torch.float64, device=device)
    if op is None:
        dist.all_reduce(reduced, dist.ReduceOp.SUM)
        reduced /= dist.get_world_size()
    else:
        dist.all_reduce(reduced, op)
    return reduced.tolist()
