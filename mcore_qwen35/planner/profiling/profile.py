"""Measures each part on every rank at once, and gives all ranks the same figures."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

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
from mcore_qwen35.trainer.step import build_optimizer

MAX_ROUND_SECONDS = 120
_ROUNDS = (3, 15)  # the fewest and the most
_SECONDS = 6  # that the rounds aim to fill
_MOST_UPDATED = 2**28
_REDUCED_BYTES = 2**24


def profile(run: Run, rows: Rows, device: torch.device) -> Measurements:
    """All ranks call it. It leaves no process group behind but the world's."""
    join_world(device, run.config.cluster.distributed_timeout_minutes)
    ranks, pp = dist.get_world_size(), run.sizes.pp
    run = run_to_measure(run, ranks)
    settings = megatron_settings(run, device.type)
    attention_kernel_of(run, settings.transformer, device)
    work = Workload.of(run, rows).model_copy(update={"backend": settings.backend})
    memory = int(_over_ranks([device_memory(device)], device, dist.ReduceOp.MIN)[0])
    batches = _batches(work, device, memory)
    note(f"Measuring one layer of each kind on {device_name(device)}")
    parts: dict[Part, Cost] = {}
    updates: list[tuple[int, float]] = []
    reset_router_loss_scale(device)
    with temporary_groups(run):
        for batch in batches:
            costs, update = _measure(run, work, batch, device)
            parts, updates = parts | costs, updates + update
            gc.collect()  # DDP's hooks and its parameters refer to each other
    take_router_losses()
    return Measurements(
        device=device_name(device),
        on_gpu=device.type == "cuda",
        memory_bytes=memory,
        ranks=ranks,
        work=work,
        parts=parts,
        update=max(updates, default=(0, 0.0))[1],
        links=_links(work.state_bytes, max(1, ranks // max(2, pp)), device) if ranks > 1 else None,
    )


def _batches(work: Workload, device: torch.device, memory: int) -> list[list[Part]]:
    """Parts that take turns meet the same drift in the machine's speed, so they are held together if they fit."""
    estimator = Estimator(work, DEVICES["h100"], device.type == "cuda")
    passing = max(cost.kept + cost.workspace for cost in map(estimator.part, parts_of(work)))
    layer = sum(held.size for block in MTP_BLOCKS for held in block_parameters(work, block))
    largest, way_out = (
        (layer + work.table_size) * (work.itemsize + 4),
        "Measure on the device that will train, or plan from estimates.",
    )
    if passing + largest > memory:
        raise UserError(
            f"Measuring needs about {in_units(passing + largest)}, and a rank here has {in_units(memory)}. {way_out}"
        )
    square = torch.ones(512, 512, dtype=getattr(torch, work.dtype), device=device)
    flops = 2 * flops_per_token(work.model, work.context) * work.tokens / work.tp
    if (
        seconds := flops / (2 * 512**3) * _seconds(lambda: square @ square, device)
    ) > MAX_ROUND_SECONDS and device.type == "cpu":
        raise UserError(
            f"A round of measuring would take {seconds:,.0f} s here; the limit is {MAX_ROUND_SECONDS}. {way_out}"
        )
    return [parts_of(work)] if passing + 5 * largest < memory / 2 else [[part] for part in parts_of(work)]


def _measure(
    run: Run, work: Workload, parts: Sequence[Part], device: torch.device
) -> tuple[dict[Part, Cost], list[tuple[int, float]]]:
    """Also returns the size of a part whose optimizer step was timed, and its seconds for each parameter."""
    probes = [Probe(run, work, part, device) for part in parts]
    for probe in probes:
        probe.seconds()  # kernels are compiled and buffers made
    sizes, started = [probe.bytes() for probe in probes], time.perf_counter()
    rounds = [[probe.seconds() for probe in probes]]
    wanted = _SECONDS * len(parts) / len(parts_of(work)) / _over_ranks([time.perf_counter() - started], device)[0]
    rounds += [
        [probe.seconds() for probe in probes] for _ in range(min(max(round(wanted), _ROUNDS[0]), _ROUNDS[1]) - 1)
    ]
    costs = {
        part: Cost(*_over_ranks([*map(statistics.median, zip(*times, strict=True)), *size], device))
        for part, times, size in zip(parts, zip(*rounds, strict=True), sizes, strict=True)
    }
    trained = sorted((probe for probe in probes if probe.trained), key=lambda probe: probe.trained)
    timed = [probe for probe in trained if probe.trained <= _MOST_UPDATED][-1:]
    return costs, [(probe.trained, _update_seconds(probe) / probe.trained) for probe in timed]


def _update_seconds(probe: Probe) -> float:
    optimizer = build_optimizer(probe.settings.optimizer, [probe.chunk])

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()
        probe.chunk.zero_grad_buffer()

    return _seconds(update, probe.device)


def _links(size: int, distance: int, device: torch.device) -> Links:
    """Times transfers there and back, between ranks that lie as far apart as neighbours in the pipeline."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    begins = rank // distance % 2 == 0
    peer, state = rank + (distance if begins else -distance), torch.zeros(size, dtype=torch.uint8, device=device)

    def there_and_back() -> None:
        for call in (dist.send, dist.recv)[:: 1 if begins else -1] if peer < ranks else ():
            call(state, peer)

    gradients = torch.zeros(_REDUCED_BYTES // 4, device=device)
    reducing = _seconds(lambda: dist.all_reduce(gradients), device) / all_reduce_traffic(ranks)
    return Links(
        send=_seconds(there_and_back, device, dist.ReduceOp.MAX) / (2 * size), all_reduce=reducing / _REDUCED_BYTES
    )


def _seconds(call: Callable[[], object], device: torch.device, how: dist.ReduceOp.RedOpType | None = None) -> float:
    call()
    clock, marks = Clock(device), []
    for _ in range(5):
        marks.append(clock.mark())
        call()
    times = clock.seconds([*marks, clock.mark()])
    return _over_ranks([statistics.median(end - start for start, end in pairwise(times))], device, how)[0]


def _over_ranks(
    values: Sequence[float], device: torch.device, how: dist.ReduceOp.RedOpType | None = None
) -> list[float]:
    """Reduces the values, by default to their mean."""
    held = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(held, dist.ReduceOp.SUM if how is None else how)
    return (held / (dist.get_world_size() if how is None else 1)).tolist()
