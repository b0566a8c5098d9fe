"""`generate` and `eval` on one rank: timed passes over the prompts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.bridge.initial import InitialWeights
from mcore_qwen35.console import global_rank, note, progress_bar
from mcore_qwen35.errors import YAML_WORDS, SettingError, UserError
from mcore_qwen35.trainer.checkpoint.start import initial_weights
from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.decoding import results
from mcore_qwen35.trainer.decoding.engine import Engine
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.decoding.result_files import RowsFile, open_rows
from mcore_qwen35.trainer.decoding.results import Pass
from mcore_qwen35.trainer.decoding.scheduler import Generation, Request
from mcore_qwen35.trainer.groups import first_to_differ, join_world

_DECODING_WORDS = YAML_WORDS | {"without_a_head": "Set generate.drafter: none."}


def _open_weights(job: Decoding) -> InitialWeights:
    run = job.run
    std = run.architecture.initializer_range
    # The notes on starting from a checkpoint are about training.
    report = (lambda line: None) if run.source.checkpoint else note
    try:
        return initial_weights(run, std, std, report)
    except SettingError as error:
        raise UserError(error.worded(_DECODING_WORDS)) from None


def start_engine(job: Decoding, device: torch.device) -> Engine:
    """Joins the other ranks, and builds and loads this one's stages."""
    weights = _open_weights(job)
    join_world(device, job.run.config.cluster.distributed_timeout_minutes)
    return Engine(job, weights, device)


def decode_prompts(
    job: Decoding, prompts: Prompts, device: torch.device, scored: bool
) -> tuple[RowsFile, list[Pass], Pass | None]:
    """Returns the file of rows, the passes that were asked for, and for `eval` one with no drafts.

    Only the first rank's passes hold generations.
    """
    if prompts.vision:
        job = job.with_vision(prompts.vision)
    weights = _open_weights(job)
    join_world(device, job.run.config.cluster.distributed_timeout_minutes)
    rows_file = _open_on_first_rank(job, prompts, weights, scored)
    left = [index for index in range(len(prompts.rows)) if index not in rows_file.finished]
    if rows_file.finished:
        note(f"{rows_file.path} has {len(rows_file.finished):,} rows already, so {len(left):,} prompts are left")
    if not left:
        dist.barrier()
        dist.destroy_process_group()
        return rows_file, [], None
    engine = Engine(job, weights, device)
    _require_same_view(engine, prompts)

    def record(generation: Generation) -> None:
        rows_file.append(results.as_row(generation, prompts, job.drafts, scored))

    if scored:
        _warm_up(engine, prompts)
    section = job.run.config.eval
    repeats = section.repeats if scored else 1
    passes = [timed_pass(engine, prompts, left, job.drafts, repeat, record) for repeat in range(repeats)]
    plain = None
    if scored and job.drafts and section.compare_plain:
        plain = timed_pass(engine, prompts, left, drafts=0, repeat=0)
    dist.barrier(engine.messenger.world)
    dist.destroy_process_group()
    return rows_file, passes, plain


def _open_on_first_rank(job: Decoding, prompts: Prompts, weights: InitialWeights, scored: bool) -> RowsFile:
    """Every rank gets the first one's result, or raises its error."""
    outcome: list[RowsFile | UserError | None] = [None]
    if global_rank() == 0:
        try:
            outcome = [open_rows(job.output_dir, prompts, _settings(job, prompts, weights), scored)]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    assert outcome[0]
    return outcome[0]


def _settings(job: Decoding, prompts: Prompts, weights: InitialWeights) -> dict[str, Any]:
    """Returns all that decides a prompt's row. The layout and the batch size don't."""
    run = job.run
    checkpoint = run.source.checkpoint
    origin = weights.origin
    drafter = run.standalone
    fingerprints = [origin.fingerprints, origin.ends_fingerprint, origin.adapter_fingerprints]
    return {
        "model": str(checkpoint.folder) if checkpoint else run.source.name,
        "weights": checkpoint.manifest.id if checkpoint else fingerprints,
        "model.dtype": run.config.model.dtype,
        "model.rope_scaling": str(run.architecture.yarn),
        **{f"generate.{name}": value for name, value in vars(job.sampling).items()},
        "generate.stop_token_ids": sorted(prompts.stop_tokens),
        "generate.seed": job.section.seed,
        "generate.num_speculative_tokens": job.drafts,
        "generate.drafter": (drafter.settings.path or drafter.name) if drafter else None,
        "generate.draft_sample_method": job.section.draft_sample_method,
    }


def timed_pass(
    engine: Engine,
    prompts: Prompts,
    indices: Sequence[int],
    drafts: int,
    repeat: int,
    record: Callable[[Generation], None] = lambda done: None,
) -> Pass:
    """Decodes the prompts at `indices`, and gathers the generations on the first rank. Every rank must call it."""
    requests = [Request(index, repeat, prompts.rows[index].ids, prompts.rows[index].images) for index in indices]
    dist.barrier(engine.messenger.world)
    started = time.perf_counter()
    title = "Decoding"
    if drafts < engine.job.drafts:
        title += " with no drafts"
    elif repeat > 0:
        title += f", repeat {repeat + 1}"
    with progress_bar(title, len(requests[:: engine.job.replicas])) as advance:

        def finished(generation: Generation) -> None:
            record(generation)
            advance(1)

        own = engine.decode(requests, drafts, prompts.stop_tokens, finished)
    by_rank: list[Any] = [[]] * engine.messenger.world.size()
    dist.gather_object(own, by_rank if global_rank() == 0 else None, group=engine.messenger.world, group_dst=0)
    generations = [generation for of_rank in by_rank for generation in of_rank]
    generations.sort(key=lambda generation: generation.request.index)
    return Pass(generations, time.perf_counter() - started)


def _warm_up(engine: Engine, prompts: Prompts) -> None:
    """First calls are slow, and would count against whichever pass came first."""
    job = engine.job
    engine.job = replace(job, sampling=replace(job.sampling, max_new_tokens=2))
    requests = [Request(index, 0, prompts.rows[0].ids[:8]) for index in range(job.replicas)]
    for drafts in sorted({0, job.drafts}):
        engine.decode(requests, drafts, stop_tokens=())
    engine.job = job


def _require_same_view(engine: Engine, prompts: Prompts) -> None:
    checkpoint = engine.job.run.source.checkpoint
    checkpoint_id = checkpoint.manifest.id if checkpoint else None
    if first_to_differ((checkpoint_id, prompts.digest), engine.messenger.world):
        raise UserError(
            "The ranks found different checkpoints or prompts. They must be on a file system that all nodes share; "
            "and beside a run that is still saving, name one checkpoint in generate.model."
        )
