"""`mcore-qwen35 generate`, and all that `eval` shares with it."""

import contextlib
import json
from argparse import Namespace

from mcore_qwen35.console import global_rank, launched_ranks, note, say
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.decoding import Decoding, resolve_decoding
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.decoding import results
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.decoding.result_files import claimed
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls
from mcore_qwen35.trainer.runtime.launch import check_local_ranks, run_command_on_ranks
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks


def run(arguments: Namespace, scored: bool = False) -> int:
    share_hub_calls()
    config = load_config(arguments.config, arguments.overrides)
    notes: list[str] = []  # They are shown once all the checks have passed, and not by the launcher.
    set_cuda_environment(config)
    job = resolve_decoding(config, launched_ranks(), notes.append)
    if job.run.config.model.init == "random":
        raise UserError(
            f"{config.output.dir} holds no checkpoint to decode with, and model.init is random. "
            "Train first, or name a model in generate.model."
        )
    prompts = Prompts(job, notes.append, scored)
    if scored:
        _check_evaluation(job, prompts, notes)
    if launched_ranks() or job.run.sizes.world == 1:
        with contextlib.ExitStack() as stack:
            if global_rank() == 0:
                stack.enter_context(claimed(job.output_dir, prompts, config.data, scored))
            for line in notes:
                note(line)
            _on_this_rank(job, prompts, scored, arguments.json, arguments.failure_context)
        return 0
    check_local_ranks(job.run.sizes.world)
    # All ranks take the same checkpoint, though a live run may save another as they start.
    checkpoint = job.run.source.checkpoint
    pinned = [f"generate.model={json.dumps(str(checkpoint.folder))}"] if checkpoint else []
    pass_answers_to_ranks()
    return run_command_on_ranks([*arguments.words, *pinned], job.run.sizes.world)


def _check_evaluation(job: Decoding, prompts: Prompts, notes: list[str]) -> None:
    section = job.run.config.eval
    if section.min_accuracy is not None and not any(row.answer for row in prompts.rows):
        raise UserError("eval.min_accuracy needs prompts with an `answer` that is a number or a choice; none has one.")
    if section.min_acceptance_length is not None and not job.drafts:
        raise UserError("eval.min_acceptance_length needs drafts, and this run makes none. Set generate.drafter.")
    if section.repeats > 1 and not job.sampling.temperature:
        notes.append("warning: greedy decoding gives each of eval.repeats the same output. Set generate.temperature.")


def _on_this_rank(job: Decoding, prompts: Prompts, scored: bool, as_json: bool, context: FailureContext) -> None:
    from mcore_qwen35.compat.device import start_device

    device = start_device()
    context.explain_memory = lambda on_gpu, held: (
        "That is the weights, and caches for generate.batch_size rows in each group. Lower that, "
        "generate.max_new_tokens or generate.prefill_tokens, or raise PP or TP."
    )
    from mcore_qwen35.trainer.decoding.passes import decode_prompts

    run = job.run
    drafts = f"{job.drafts} drafts a round" if job.drafts else "no drafts"
    note(f"Decoding {len(prompts.rows):,} prompts with {run.source.name} on {run.placement.layout} ({run.sizes})")
    note(f"{job.sampling}; {drafts}".capitalize())
    rows_file, passes, plain = decode_prompts(job, prompts, device, scored)
    if global_rank() > 0:
        return

    rows = rows_file.sort()
    summary = results.write_results(job, prompts, rows, passes, plain, scored)
    note(f"The rows are in {rows_file.path}")
    lines: list[str] = []
    if passes and not scored:
        lines += results.first_rows(prompts, passes[0])
    lines += results.summary_lines(summary)
    say(json.dumps(summary, indent=2) if as_json else "\n".join(lines))
    missed = results.missed_thresholds(summary, run.config.eval) if scored else []
    if missed:
        raise RunError(f"The evaluation falls short: {'; '.join(missed)}.")
