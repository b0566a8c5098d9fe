"""What decoding measured, and the files that hold it."""

import glob
import json
import statistics
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_qwen35.config.decoding import Decoding
from mcore_qwen35.data.rows import IGNORE
from mcore_qwen35.decoding.answers import predicted
from mcore_qwen35.decoding.prompts import Prompts
from mcore_qwen35.decoding.scheduler import Generation
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.files import lock, sole_writer

GENERATIONS, ACCEPTANCE, EVALUATION = "generations.jsonl", "acceptance.json", "eval.json"


@dataclass(frozen=True)
class Pass:
    """Over all the prompts, in their order."""

    generations: list[Generation]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(generation.output) for generation in self.generations)


def as_row(generation: Generation, prompts: Prompts, scored: bool) -> dict[str, Any]:
    """`input_ids` and `labels` make it a token row, whose output is what is learnt."""
    request, output = generation.request, generation.output
    prompt, text = prompts.rows[request.index], prompts.text_of(output)
    row = {"index": request.index, "repeat": request.repeat, "text": text, "finish_reason": generation.finish_reason}
    if scored and prompt.answer and text is not None:
        given = predicted("<think>" * prompt.opens_reasoning + text, prompt.answer)
        row |= {"expected": prompt.answer, "predicted": given, "correct": given == prompt.answer}
    return row | {
        "num_drafts": len(generation.accepted),
        "num_accepted": sum(generation.accepted),
        "output_ids": output,
        "input_ids": request.prompt.tolist() + output,
        "labels": [IGNORE] * len(request.prompt) + output,
        **({"images": [image.file.as_written() for image in request.images]} if request.images else {}),
    }


def as_line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"


def acceptance(generations: Iterable[Generation], drafts: int) -> dict[str, Any]:
    """Counts as vLLM does: a round is one draft, and its accepted tokens count even past the end of the row."""
    rounds = [accepted for generation in generations for accepted in generation.accepted]
    by_position = [sum(accepted > position for accepted in rounds) for position in range(drafts)]
    return {
        "num_speculative_tokens": drafts,
        "num_drafts": len(rounds),
        "accepted_per_position": by_position,
        "rate_per_position": [count / len(rounds) if rounds else None for count in by_position],
        "acceptance_length": 1 + sum(rounds) / len(rounds) if rounds else None,
    }


def spread(values: Sequence[float]) -> dict[str, Any]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "each": list(values)}


def append(folder: Path, row: dict[str, Any]) -> None:
    """Each copy of the model appends its own rows."""
    with (folder / GENERATIONS).open("a", encoding="utf-8") as file:
        lock(file, wait=True)
        file.write(as_line(row))
        file.flush()


def claimed(job: Decoding, prompts: Prompts, scored: bool) -> AbstractContextManager[None]:
    """Its lock is not training's, so decoding can run beside a live run."""
    folder, data = job.output_dir, job.run.config.data
    read = {path.resolve(): "generate.prompts" for location in prompts.locations for path in location.files}
    for key, sources in (("data.train", data.train), ("data.valid", data.valid)):
        for source in sources or ():
            # `generate` may write the training data once. `eval`'s rows never become it.
            named = [*glob.glob(source.path, recursive=True), *[source.path] * scored]  # noqa: PTH207
            read |= {Path(name).resolve(): key for name in named}
    for path in (folder / name for name in (GENERATIONS, ACCEPTANCE, EVALUATION)):
        if key := read.get(path.resolve(), ""):
            raise UserError(f"The results would replace {path}, which is {key}. Set another generate.output_dir.")
    return sole_writer(folder / ".decoding.lock", "generate.output_dir")
