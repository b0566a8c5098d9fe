"""What decoding measured, as rows and as counts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.trainer.decoding.answers import predicted
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.decoding.scheduler import Generation

Row = dict[str, Any]


@dataclass(frozen=True)
class Pass:
    """Over the prompts that were left to decode, in their order."""

    generations: list[Generation]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(generation.output) for generation in self.generations)


def as_row(generation: Generation, prompts: Prompts, drafts: int, scored: bool) -> Row:
    """`input_ids` and `labels` make it a token row, whose output is what is learnt."""
    request = generation.request
    output = generation.output
    prompt = prompts.rows[request.index]
    text = prompts.text_of(output)
    row: Row = {"index": request.index, "repeat": request.repeat, "text": text}
    row["finish_reason"] = generation.finish_reason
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


def acceptance(rows: Sequence[Row], drafts: int) -> dict[str, Any]:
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


def spread(values: Sequence[float]) -> dict[str, Any]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "each": list(values)}
