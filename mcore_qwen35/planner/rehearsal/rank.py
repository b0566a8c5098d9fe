"""Runs the real trainer as one process of a pipeline rank, and records its counts and its memory."""

import bisect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import torch
import torch.distributed as dist

from mcore_qwen35.compat.optimizer_state import owned_states
from mcore_qwen35.planner.rehearsal.acceptance import UncountedMeter, count_meter
from mcore_qwen35.planner.rehearsal.record import Holder, RankRecord, Request
from mcore_qwen35.planner.rehearsal.routing import force_routing
from mcore_qwen35.planner.rehearsal.samples import FullSequences
from mcore_qwen35.planner.rehearsal.weights import NO_WEIGHTS
from mcore_qwen35.planner.virtual_gpu import lone_rank
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY, Block
from mcore_qwen35.planner.virtual_gpu.device_tensors import allocation_of
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in
from mcore_qwen35.trainer.checkpoint.state import pieces_on_host, pieces_to_save, weight_pieces
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.gpu.garbage import collections_paused
from mcore_qwen35.trainer.gpu.warm_up import warm_up
from mcore_qwen35.trainer.megatron_config import attention_kernel_of
from mcore_qwen35.trainer.settings import megatron_settings
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.checkpoint.writer import split_into_chunks

Tallies = dict[str, Counter[str]]  # a copy of the fields of `Counts`


def rehearse_rank(request: Request, pipeline_rank: int, advance: Callable[[], object]) -> RankRecord:
    """Builds the model, warms up, takes the request's steps and prepares a save.

    Call it once in a process, on the hollow GPU.

    Args:
        request: The job.
        pipeline_rank: This process acts as the first process of this pipeline rank.
        advance: Is called after each chunk's forward pass in a step.
    """
    run = request.run
    # A time, here, is a length of `history`.
    history: list[Block] = []
    MEMORY.history = history
    phases = {0: "building the model"}  # by the time at which each began
    forward_ends: list[int] = []

    def on_forward_end() -> None:
        forward_ends.append(len(history))
        advance()

    rank = pipeline_rank * run.sizes.world // run.sizes.pp
    dist.init_process_group("nccl", store=dist.HashStore(), rank=rank, world_size=run.sizes.world)
    experts = run.architecture.experts
    if experts:
        force_routing(experts.num_experts, run.sizes.ep, request.imbalance)
    settings = megatron_settings(run, "cuda")
    samples = FullSequences(run, request.rows)
    settings.transformer.cuda_graph_warmup_steps = sys.maxsize  # Its steps differ in length, and so stay eager.
    attention_kernel_of(run, settings.transformer, torch.device("cuda"))
    trainer = Trainer(run, settings, NO_WEIGHTS)
    trainer.pipeline.meter_type = UncountedMeter
    _set_microbatches(trainer, run, 1)

    phases[len(history)] = "the warm-up"
    warm_up(trainer, samples)

    settings.transformer.timers = _timers_that_call(on_forward_end)
    tallies = []
    for microbatches in request.steps:
        phases[len(history)] = "a step"
        _set_microbatches(trainer, run, microbatches)
        if settings.transformer.fine_grained_activation_offloading:  # Its first step differs from the others.
            trainer.step(samples)
        tallies.append(_counted_step(trainer, samples))
    events = list(lone_rank.EVENTS)
    counts = extrapolated(tallies, request.steps, run.sizes.microbatches)
    _set_microbatches(trainer, run, run.sizes.microbatches)
    counts = _with_acceptance_meter(counts, trainer, samples)

    phases[len(history)] = "a save"
    pieces = pieces_to_save(trainer)
    frozen_pieces = weight_pieces(trainer, frozen=True) if run.config.train.save_frozen else ()
    host_pieces = pieces_on_host(chain(pieces, frozen_pieces), copy=run.config.train.async_save)
    chunks = list(split_into_chunks(host_pieces))

    peak_phase_start = max(start for start in phases if start < MEMORY.peak_time)
    return RankRecord(
        pipeline_rank=pipeline_rank,
        backend=settings.backend,
        holders=_holders(trainer, history, peak_phase_start, forward_ends),
        peak_in=phases[peak_phase_start],
        counts=counts,
        save_chunks=len(chunks),
        save_bytes=sum(chunk.values.nbytes for chunk in chunks),
        events=events,
    )


def _timers_that_call(on_forward_end: Callable[[], None]) -> Callable[..., SimpleNamespace]:
    """Returns a stand-in for Megatron's `Timers`. Each schedule stops `forward-compute` when a forward pass ends."""

    def timer(name: str, **_: object) -> SimpleNamespace:
        def stop(**_: object) -> None:
            if name == "forward-compute":
                on_forward_end()

        return SimpleNamespace(start=lambda **_: None, stop=stop)

    return timer


def _set_microbatches(trainer: Trainer, run: Run, count: int) -> None:
    sizes = replace(run.sizes, global_batch=count * run.sizes.micro_batch * run.sizes.dp, rampup=None)
    resized = replace(run, sizes=sizes)
    trainer.run = resized
    trainer.pipeline.run = resized


def _counted_step(trainer: Trainer, samples: FullSequences) -> Tallies:
    """Takes a step and returns its counts. Its transfers are left in `lone_rank.EVENTS`."""
    COUNTS.clear()
    lone_rank.EVENTS.clear()
    with collections_paused():
        trainer.step(samples)
    return {name: counter.copy() for name, counter in vars(COUNTS).items()}


def extrapolated(tallies: list[Tallies], steps: list[int], microbatches: int) -> dict[str, dict[str, int]]:
    """Returns the counts of a long step, from those of the last two of the shorter steps that ran.

    Args:
        tallies: The counts of each step that ran.
        steps: The number of micro-batches in each of those steps.
        microbatches: The number of micro-batches in the long step.
    """
    before, last = tallies[-2:]
    period = max(1, steps[-1] - steps[-2])
    repeats = (microbatches - steps[-1]) // period
    counts: dict[str, dict[str, int]] = {}
    for name, counter in last.items():
        counts[name] = {}
        for key, count in counter.most_common():
            added_by_a_period = count - before[name][key]
            counts[name][key] = count + repeats * added_by_a_period
    return counts


def _with_acceptance_meter(
    counts: dict[str, dict[str, int]], trainer: Trainer, samples: FullSequences
) -> dict[str, dict[str, int]]:
    """Adds the counts of the acceptance meter, which the steps left out."""
    COUNTS.clear()
    count_meter(trainer.pipeline, samples)
    totals = {}
    for name, counter in vars(COUNTS).items():
        counter.update(counts[name])
        totals[name] = dict(counter.most_common())
    return totals


def _kinds_of_state(trainer: Trainer) -> dict[Block | None, str]:
    """Says of each block of the model's state whether it holds weights, gradients or the optimizer's state."""
    parameters = [held.parameter for held in trainer.parameters]
    gradients = [getattr(parameter, "main_grad", None) for parameter in parameters]
    optimizer_state = []
    for state in owned_states(trainer.optimizer):
        optimizer_state.append(state.updated)
        optimizer_state.extend(state.adam.state[state.updated].values())
    kinds = {}
    # Where a block is of two kinds, such as fp32 weights that the optimizer updates in place, the later one wins.
    for kind, values in (("optimizer", optimizer_state), ("gradients", gradients), ("weights", parameters)):
        for tensor in tensors_in(values):
            allocation = allocation_of(tensor)
            if allocation:
                kinds[allocation.block] = kind
    return kinds


def _outlives_a_forward_pass(block: Block, forward_ends: list[int]) -> bool:
    next_end = bisect.bisect_right(forward_ends, block.born)
    return next_end < len(forward_ends) and forward_ends[next_end] < block.freed


def _holders(trainer: Trainer, history: list[Block], peak_phase_start: int, forward_ends: list[int]) -> list[Holder]:
    """Returns what holds the memory at the peak, the largest first.

    Activations are what a step allocates and still holds at the end of a forward pass.
    """
    kinds_of_state = _kinds_of_state(trainer)
    is_model_built = peak_phase_start > 0
    sizes = Counter[tuple[str, str]]()
    for block in history[: MEMORY.peak_time]:
        if block.freed < MEMORY.peak_time or not block.size:
            continue
        if block in kinds_of_state:
            kind = kinds_of_state[block]
        elif is_model_built and block.born >= peak_phase_start and _outlives_a_forward_pass(block, forward_ends):
            kind = "activations"
        else:
            kind = "temporary"
        sizes[kind, block.line] += block.size
    return [Holder(kind, line, size) for (kind, line), size in sizes.most_common()]
