"""Runs the real trainer as one process of a pipeline rank, and keeps account of it."""

import bisect
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.compat.optimizer_state import owned_states
from mcore_qwen35.planner.rehearsal.acceptance import UncountedMeter, count_meter
from mcore_qwen35.planner.rehearsal.record import Holder, RankRecord, Request
from mcore_qwen35.planner.rehearsal.routing import force_routing
from mcore_qwen35.planner.rehearsal.samples import FullSequences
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
from mcore_qwen35.trainer.step import Trainer
from mcore_qwen35.weights.checkpoint.writer import split_into_chunks

_NO_WEIGHTS = SimpleNamespace(read_into=lambda key, box, out: None)
Tallies = dict[str, Counter[str]]


def rehearse_rank(request: Request, pipeline_rank: int, advance: Callable[[], object]) -> RankRecord:
    """Call it once in a process, on the hollow GPU. `advance` is called after each chunk's forward pass in a step."""
    run, history = request.run, list[Block]()
    rank, MEMORY.history = pipeline_rank * run.sizes.world // run.sizes.pp, history
    dist.init_process_group("nccl", store=dist.HashStore(), rank=rank, world_size=run.sizes.world)
    if experts := run.architecture.experts:
        force_routing(experts.num_experts, run.sizes.ep, request.imbalance)
    settings, samples = megatron_settings(run, "cuda"), FullSequences(run, request.rows)
    settings.transformer.cuda_graph_warmup_steps = sys.maxsize  # Its steps differ in length, and so stay eager.
    attention_kernel_of(run, settings.transformer, torch.device("cuda"))
    trainer = Trainer(run, settings, _NO_WEIGHTS)
    trainer.pipeline.meter_type = UncountedMeter
    _set_microbatches(trainer, run, 1)
    phases, forward_ends = {0: "building the model", len(history): "the warm-up"}, []
    warm_up(trainer, samples)

    def timer(name: str, **_: object) -> SimpleNamespace:
        """Each of Megatron's schedules stops this timer when a forward pass ends."""

        def stop(**_: object) -> None:
            if name == "forward-compute":
                forward_ends.append(len(history))
                advance()

        return SimpleNamespace(start=lambda **_: None, stop=stop)

    settings.transformer.timers = timer
    tallies = []
    for microbatches in request.steps:
        phases[len(history)] = "a step"
        _set_microbatches(trainer, run, microbatches)
        if settings.transformer.fine_grained_activation_offloading:  # Its first step differs from the others.
            trainer.step(samples)
        COUNTS.clear()
        lone_rank.EVENTS.clear()
        with collections_paused():
            trainer.step(samples)
        tallies.append({name: counter.copy() for name, counter in vars(COUNTS).items()})
    events, counts = list(lone_rank.EVENTS), extrapolated(tallies, request.steps, run.sizes.microbatches)
    _set_microbatches(trainer, run, run.sizes.microbatches)
    COUNTS.clear()
    count_meter(trainer.pipeline, samples)
    for name, total in vars(COUNTS).items():
        total.update(counts[name])
        counts[name] = dict(total.most_common())
    phases[len(history)] = "a save"
    pieces = chain(pieces_to_save(trainer), weight_pieces(trainer, frozen=True) if run.config.train.save_frozen else ())
    chunks = list(split_into_chunks(pieces_on_host(pieces, copy=run.config.train.async_save)))
    began = max(start for start in phases if start < MEMORY.peak_time)
    return RankRecord(
        pipeline_rank,
        settings.backend,
        _holders(trainer, history, began, forward_ends),
        phases[began],
        counts,
        len(chunks),
        sum(chunk.values.nbytes for chunk in chunks),
        events,
    )


def _set_microbatches(trainer: Trainer, run: Run, count: int) -> None:
    sizes = replace(run.sizes, global_batch=count * run.sizes.micro_batch * run.sizes.dp, rampup=None)
    trainer.run = trainer.pipeline.run = replace(run, sizes=sizes)


def extrapolated(tallies: list[Tallies], steps: list[int], microbatches: int) -> dict[str, dict[str, int]]:
    """Returns the counts of a step of `microbatches`, from those of the shorter steps that ran."""
    before, last = tallies[-2:]
    repeats = (microbatches - steps[-1]) // max(1, steps[-1] - steps[-2])
    return {
        name: {key: count + repeats * (count - before[name][key]) for key, count in counter.most_common()}
        for name, counter in last.items()
    }


def _blocks_of(values: Iterable[Any]) -> list[Block | None]:
    return [held.block for tensor in tensors_in(values) if (held := allocation_of(tensor))]


def _holders(trainer: Trainer, history: list[Block], began: int, forward_ends: list[int]) -> list[Holder]:
    """Activations are what a step allocates and still holds at the end of a forward pass."""
    parameters = [held.parameter for held in trainer.parameters]
    states = [[state.updated, *state.adam.state[state.updated].values()] for state in owned_states(trainer.optimizer)]
    kinds = (
        dict.fromkeys(_blocks_of(states), "optimizer")
        | dict.fromkeys(_blocks_of(getattr(each, "main_grad", None) for each in parameters), "gradients")
        | dict.fromkeys(_blocks_of(parameters), "weights")
    )
    sizes = Counter[tuple[str, str]]()
    for block in history[: MEMORY.peak_time]:
        if block.freed >= MEMORY.peak_time and block.size:
            ends = forward_ends[bisect.bisect_right(forward_ends, block.born) :][:1]
            is_activation = block.born >= began > 0 and any(end < block.freed for end in ends)
            sizes[kinds.get(block, "activations" if is_activation else "temporary"), block.line] += block.size
    return [Holder(kind, line, size) for (kind, line), size in sizes.most_common()]
