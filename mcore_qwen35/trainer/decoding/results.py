"""What decoding measured: a row for each generation, the summary of all, and the summary in words."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.config.generate_section import EvalSection
from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.trainer.decoding.answers import predicted
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.decoding.result_files import ACCEPTANCE, EVALUATION, Row
from mcore_qwen35.trainer.decoding.scheduler import Generation
from mcore_qwen35.weights.files import write_whole

_SHOWN_ROWS = 3
_SHOWN_PROMPT_TOKENS = 40
_SHOWN_REPLY_CHARACTERS = 1000


@dataclass(frozen=True)
class Pass:
    """One timed pass over the prompts that were left to decode. The generations are in the prompts' order."""

    generations: list[Generation]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(generation.output) for generation in self.generations)


def as_row(generation: Generation, prompts: Prompts, drafts: int, scored: bool) -> Row:
    """With its `input_ids` and `labels`, the row is also training data in which the output is supervised."""
    request = generation.request
    output = generation.output
    prompt = prompts.rows[request.index]
    text = prompts.text_of(output)
    row: Row = {
        "index": request.index,
        "repeat": request.repeat,
        "text": text,
        "finish_reason": generation.finish_reason,
    }
    if scored and prompt.answer and text is not None:
        opening = "<think>" if prompt.opens_reasoning else ""
        given = predicted(opening + text, prompt.answer)
        row |= {"expected": prompt.answer, "predicted": given, "correct": given == prompt.answer}
    row |= {
        "num_drafts": len(generation.accepted),
        "num_accepted": sum(generation.accepted),
        "accepted_per_position": [sum(count > at for count in generation.accepted) for at in range(drafts)],
        "output_ids": output,
        "input_ids": request.prompt.tolist() + output,
        "labels": [IGNORE] * len(request.prompt) + output,
    }
    if request.images:
        row["images"] = [image.file.as_written() for image in request.images]
    return row


def write_results(
    job: Decoding, prompts: Prompts, rows: Sequence[Row], passes: Sequence[Pass], plain: Pass | None, scored: bool
) -> dict[str, Any]:
    """Writes acceptance.json, and for `eval` eval.json. Returns the summary.

    Args:
        job: What was run, and where its results go.
        prompts: All the prompts.
        rows: All the rows, including those of earlier launches.
        passes: This launch's passes, which alone give the speed.
        plain: The pass with no drafts, if there was one.
        scored: Whether the command is `eval`.
    """
    counts = _acceptance(rows, job.drafts)
    write_whole(job.output_dir / ACCEPTANCE, json.dumps(counts, indent=2) + "\n")
    generations = [generation for done in passes for generation in done.generations]
    seconds = sum(done.seconds for done in passes)
    tokens = sum(done.tokens for done in passes)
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
        "tokens_per_second": tokens / seconds if passes else None,
    }
    if scored:
        summary["plain_tokens_per_second"] = plain.tokens / plain.seconds if plain else None
        summary |= _accuracy(rows, repeats=len(passes))
        write_whole(job.output_dir / EVALUATION, json.dumps(summary, indent=2) + "\n")
    return summary


def _acceptance(rows: Sequence[Row], drafts: int) -> dict[str, Any]:
    """Counts as vLLM does: a round is one draft, and its accepted tokens count even past the end of the row."""
    rounds = sum(row["num_drafts"] for row in rows)
    by_position = [sum(row["accepted_per_position"][position] for row in rows) for position in range(drafts)]
    return {
        "num_speculative_tokens": drafts,
        "num_drafts": rounds,
        "accepted_per_position": by_position,
        "rate_per_position": [count / rounds if rounds else None for count in by_position],
        "acceptance_length": 1 + sum(by_position) / rounds if rounds else None,
    }


def _accuracy(rows: Sequence[Row], repeats: int) -> dict[str, Any]:
    marks: list[list[bool]] = [[] for _ in range(repeats)]
    for row in rows:
        if "correct" in row:
            marks[row["repeat"]].append(row["correct"])
    num_scored = len(marks[0])
    accuracies = [sum(of_repeat) / len(of_repeat) for of_repeat in marks] if num_scored else []
    return {
        "repeats": repeats,
        "scored": num_scored,
        "accuracy": statistics.fmean(accuracies) if accuracies else None,
        "accuracy_std": statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        "accuracies": accuracies,
    }


def first_rows(prompts: Prompts, done: Pass) -> Iterator[str]:
    """Yields the first few prompts' ends with their replies, for the console."""
    for generation in done.generations[:_SHOWN_ROWS]:
        ids = generation.request.prompt[-_SHOWN_PROMPT_TOKENS:].tolist()
        asked = prompts.tokenizer.decode(ids) if prompts.tokenizer else ids
        reply = str(prompts.text_of(generation.output) if prompts.tokenizer else generation.output)
        if len(reply) > _SHOWN_REPLY_CHARACTERS:
            reply = reply[:_SHOWN_REPLY_CHARACTERS] + "..."
        yield f"[{generation.request.index}] {asked!r}\n{reply}\n"


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yields what `write_results` returned, in words."""
    line = f"{summary['output_tokens']:,} tokens"
    speed = summary["tokens_per_second"]
    plain_speed = summary.get("plain_tokens_per_second")
    if speed:
        line += f" at {speed:,.1f} tokens/s"
    if speed and plain_speed:
        line += f"; {plain_speed:,.1f} with no drafts ({speed / plain_speed:.2f} times)"
    yield line

    if summary["cut_short"]:
        yield f"{summary['cut_short']:,} replies were cut short by generate.max_new_tokens or the context"
    reused = summary["prompt_tokens"] - summary["computed_prompt_tokens"]
    if reused:
        yield f"{reused:,} of {summary['prompt_tokens']:,} prompt tokens came from a shared prefix"
    if summary.get("scored"):
        deviation = f" +- {summary['accuracy_std']:.2%} over the repeats" if summary["repeats"] > 1 else ""
        unscored = summary["prompts"] - summary["scored"]
        rest = f"; {unscored:,} more have no answer to score" if unscored > 0 else ""
        yield f"Accuracy {summary['accuracy']:.2%}{deviation} on {summary['scored']:,} rows{rest}"
    rounds = summary["num_drafts"]
    if rounds:
        rates = ", ".join(f"{rate:.1%}" for rate in summary["rate_per_position"])
        yield f"Acceptance length {summary['acceptance_length']:.3f} over {rounds:,} drafts; by position {rates}"


def missed_thresholds(summary: dict[str, Any], section: EvalSection) -> list[str]:
    """Returns a phrase for each `eval.min_*` that the summary falls short of."""
    thresholds = {"accuracy": section.min_accuracy, "acceptance_length": section.min_acceptance_length}
    missed = []
    for name, least in thresholds.items():
        value = summary[name] or 0
        if least is not None and value < least - 1e-12:
            missed.append(f"{name} is {value:.6g}, and eval.min_{name} is {least:g}")
    return missed
