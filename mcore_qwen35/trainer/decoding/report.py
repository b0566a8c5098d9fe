"""Writes the results of finished passes, and says them in words."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.config.generate_section import EvalSection
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.decoding.result_files import ACCEPTANCE, EVALUATION
from mcore_qwen35.trainer.decoding.results import Pass, Row, acceptance, spread
from mcore_qwen35.weights.files import write_whole

_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 1000


def write_results(
    job: Decoding, prompts: Prompts, rows: Sequence[Row], passes: Sequence[Pass], plain: Pass | None, scored: bool
) -> dict[str, Any]:
    """Returns the summary. `rows` include those of earlier launches, while the speed is that of `passes` alone."""
    counts = acceptance(rows, job.drafts)
    write_whole(job.output_dir / ACCEPTANCE, json.dumps(counts, indent=2) + "\n")
    generations = [generation for done in passes for generation in done.generations]
    seconds = sum(done.seconds for done in passes)
    summary = {
        "model": job.run.source.name,
        "layout": str(job.run.placement.layout),
        "sampling": vars(job.sampling) | job.section.model_dump(include={"seed", "draft_sample_method"}),
        "prompts": len(prompts.rows),
        "prompt_tokens": sum(len(generation.request.prompt) for generation in generations),
        "computed_prompt_tokens": sum(generation.computed for generation in generations),
        "output_tokens": sum(len(row["output_ids"]) for row in rows),
        "cut_short": sum(row["finish_reason"] == "length" for row in rows),
        **counts,
        "tokens_per_second": sum(done.tokens for done in passes) / seconds if passes else None,
    }
    if scored:
        marks = [
            [row["correct"] for row in rows if row["repeat"] == repeat and "correct" in row]
            for repeat in range(len(passes))
        ]
        accuracy = spread([sum(held) / len(held) for held in marks]) if marks[0] else {}
        summary |= {
            "plain_tokens_per_second": plain and plain.tokens / plain.seconds,
            "repeats": len(passes),
            "scored": len(marks[0]),
            "accuracy": accuracy.get("mean"),
            "accuracy_std": accuracy.get("std"),
            "accuracies": accuracy.get("each", []),
        }
        write_whole(job.output_dir / EVALUATION, json.dumps(summary, indent=2) + "\n")
    return summary


def first_rows(prompts: Prompts, done: Pass) -> Iterator[str]:
    for generation in done.generations[:_SHOWN_ROWS]:
        ids, output = generation.request.prompt[-40:].tolist(), generation.output
        asked = prompts.tokenizer.decode(ids) if prompts.tokenizer else ids
        reply = str(prompts.text_of(output) if prompts.tokenizer else output)
        shown = reply[:_SHOWN_CHARACTERS] + "..." * (len(reply) > _SHOWN_CHARACTERS)
        yield f"[{generation.request.index}] {asked!r}\n{shown}\n"


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    plain = summary.get("plain_tokens_per_second")
    speed = summary["tokens_per_second"]
    without = f"; {plain:,.1f} with no drafts ({speed / plain:.2f} times)" if plain else ""
    at_speed = f" at {speed:,.1f} tokens/s{without}" if speed else ""
    yield f"{summary['output_tokens']:,} tokens{at_speed}"
    if summary["cut_short"]:
        yield f"{summary['cut_short']:,} replies were cut short by generate.max_new_tokens or the context"
    if reused := summary["prompt_tokens"] - summary["computed_prompt_tokens"]:
        yield f"{reused:,} of {summary['prompt_tokens']:,} prompt tokens came from a shared prefix"
    if summary.get("scored"):
        deviation = f" +- {summary['accuracy_std']:.2%} over the repeats" if summary["repeats"] > 1 else ""
        unscored = summary["prompts"] - summary["scored"]
        rest = f"; {unscored:,} more have no answer to score" * (unscored > 0)
        yield f"Accuracy {summary['accuracy']:.2%}{deviation} on {summary['scored']:,} rows{rest}"
    if rounds := summary["num_drafts"]:
        rates = ", ".join(f"{rate:.1%}" for rate in summary["rate_per_position"])
        yield f"Acceptance length {summary['acceptance_length']:.3f} over {rounds:,} drafts; by position {rates}"


def missed_thresholds(summary: dict[str, Any], section: EvalSection) -> list[str]:
    wanted = {"accuracy": section.min_accuracy, "acceptance_length": section.min_acceptance_length}
    return [
        f"{name} is {summary[name] or 0:.6g}, and eval.min_{name} is {least:g}"
        for name, least in wanted.items()
        if least is not None and (summary[name] or 0) < least - 1e-12
    ]
