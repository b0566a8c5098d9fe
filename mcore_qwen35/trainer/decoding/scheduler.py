"""Decides each round of each group, on the first stage. It needs no torch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcore_qwen35.model.cached.rounds import Block, Draw, ImageSpan, Move, Outcome, Round
from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.data.images.patches import Image
from mcore_qwen35.trainer.decoding.prefill import Piece, pieces


@dataclass(frozen=True)
class Request:
    index: int
    repeat: int
    prompt: np.ndarray
    images: tuple[Image, ...] = ()

    @property
    def lag(self) -> int:
        """An image takes fewer positions than tokens."""
        return sum(image.end - image.start - max(image.grid) for image in self.images)


def _told_apart(requests: Sequence[Request]) -> list[np.ndarray]:
    """Gives each distinct image a token of its own, so that only the same image is a shared prefix."""
    prompts, numbers = [], dict[str, int]()
    for request in requests:
        prompts.append(request.prompt.copy() if request.images else request.prompt)
        for image in request.images:
            prompts[-1][image.start : image.end] = -1 - numbers.setdefault(image.digest, len(numbers))
    return prompts


@dataclass
class Generation:
    request: Request
    output: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # in each round that had drafts
    computed: int = 0  # prompt tokens that were run for it, and not taken from a saved state
    finish_reason: str | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)


@dataclass
class _Row:
    generation: Generation
    random: np.random.Generator
    drafts: list[int] = field(default_factory=list)
    uniforms: list[float] = field(default_factory=list)  # one for each position, whether or not it was drafted
    draft_states: Any = None


class Scheduler:
    """A group's rows stay in its first slots, so a stage works on slices of its caches. Saved prefixes come last."""

    def __init__(
        self,
        job: Decoding,
        requests: Sequence[Request],
        groups: int,
        drafts: int,
        stop_tokens: Collection[int],
        finished: Callable[[Generation], None],
    ) -> None:
        self.job, self.drafts, self.stop_tokens, self.finished = job, drafts, stop_tokens, finished
        self.capacity = min(job.section.batch_size, -(-len(requests) // groups))
        self.generations = [Generation(request) for request in requests]
        prompts = _told_apart(requests)
        self._pieces = list(pieces(prompts, job.section.prefill_tokens, job.section.prefix_reuse))[::-1]
        self._first_saved = groups * self.capacity
        self.slots = self._first_saved + max(
            (piece.target + 1 for piece in self._pieces if piece.target is not None), default=0
        )
        self._rows: list[list[_Row]] = [[] for _ in range(groups)]

    def next_round(self, group: int, outcome: Outcome | None) -> Round | None:
        """Returns the group's next round from the outcome of its last, or None once it has no more work."""
        rows, first = self._rows[group], group * self.capacity
        kept = self._advance(rows, outcome) if outcome else []
        work = Round(group, first, self.drafts, kept, self._close_gaps(rows, first))
        if rows:
            tokens = [[row.generation.output[-1], *row.drafts] for row in rows]
            work.draws.extend(self._draw(row, index * (1 + self.drafts)) for index, row in enumerate(rows))
            starts, lags = [draw.position for draw in work.draws], [draw.lag for draw in work.draws]
            work.blocks.append(Block(first, tokens, starts, is_tentative=True, lags=lags))
        budget = self.job.section.prefill_tokens
        while self._pieces and (len(rows) < self.capacity or self._pieces[-1].target is not None):
            if (budget := budget - (self._pieces[-1].stop - self._pieces[-1].start)) < 0:
                break
            self._add(self._pieces.pop(), work, rows)
        return work if work.blocks else None

    def _advance(self, rows: list[_Row], outcome: Outcome) -> list[int]:
        kept = []
        states = [None] * len(rows) if outcome.draft_states is None else outcome.draft_states
        for row, (accepted, token), drafts, held in zip(rows, outcome.verdicts, outcome.drafts, states, strict=True):
            generation = row.generation
            if generation.output:
                kept.append(1 + accepted)
            if row.drafts:
                generation.accepted.append(accepted)
            for new in (*row.drafts[:accepted], token):
                generation.output.append(new)
                if reason := self._reason_to_finish(generation):
                    generation.finish_reason = reason
                    self.finished(generation)
                    break
            row.drafts, row.draft_states, row.uniforms = drafts, held, row.uniforms[1 + accepted :]
        return kept

    def _reason_to_finish(self, generation: Generation) -> str | None:
        if generation.output[-1] in self.stop_tokens:
            return "stop"
        is_full = len(generation.output) == self.job.sampling.max_new_tokens or generation.length == self.job.context
        return "length" if is_full else None

    @staticmethod
    def _close_gaps(rows: list[_Row], first: int) -> list[Move]:
        moves, index = [], 0
        while index < len(rows):
            if rows[-1].generation.finish_reason:
                rows.pop()
                continue
            if rows[index].generation.finish_reason:
                rows[index] = rows.pop()
                moves.append(Move(first + len(rows), first + index, rows[index].generation.length - 1))
            index += 1
        return moves

    def _add(self, piece: Piece, work: Round, rows: list[_Row]) -> None:
        generation = self.generations[piece.prompt]
        request, is_last = generation.request, piece.target is None
        generation.computed += piece.stop - piece.start
        work.blocks.append(
            Block(
                slot=work.first_slot + len(rows) if piece.target is None else self._first_saved + piece.target,
                tokens=[request.prompt[piece.start : piece.stop].tolist()],
                starts=[piece.start],
                source=None if piece.source is None else self._first_saved + piece.source,
                following=None if is_last else int(request.prompt[piece.stop]),
                images=tuple(
                    ImageSpan(piece.prompt, number, image.start, image.grid)
                    for number, image in enumerate(request.images)
                ),
            )
        )
        if is_last:
            rows.append(_Row(generation, np.random.default_rng([self.job.section.seed, request.repeat, request.index])))
            work.draws.append(self._draw(rows[-1], sum(block.size for block in work.blocks) - 1))

    def _draw(self, row: _Row, at: int) -> Draw:
        sampling, generation = self.job.sampling, row.generation
        if sampling.temperature:
            row.uniforms = row.uniforms + row.random.random(1 + len(row.drafts) - len(row.uniforms)).tolist()
        generated = list(set(generation.output)) if sampling.presence_penalty else []
        last = min(len(generation.request.prompt) + sampling.max_new_tokens, self.job.context) - 1
        draw = Draw(at, generation.length - 1, row.drafts, row.uniforms, generated, last, generation.request.lag)
        if sampling.repetition_penalty != 1:
            draw = draw._replace(seen=np.union1d(generation.request.prompt, generation.output).astype(int).tolist())
        if not (self.job.samples_drafts and self.drafts):
            return draw
        judging, drafting = row.random.random((2, self.drafts)).tolist()
        return draw._replace(draft_states=row.draft_states, judging=judging, drafting=drafting)
