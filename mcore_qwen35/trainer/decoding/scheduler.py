"""Decides each round of each group, on the first stage. It needs no torch."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcore_qwen35.model.cached.rounds import Block, Draw, ImageSpan, Move, Outcome, Round
from mcore_qwen35.trainer.config.generate_section import GenerateSection
from mcore_qwen35.trainer.config.sampling import Sampling
from mcore_qwen35.trainer.data.images.patches import Image
from mcore_qwen35.trainer.decoding.prefill import Piece, pieces


@dataclass(frozen=True)
class Request:
    index: int  # of the prompt
    repeat: int  # the pass, under `eval.repeats`
    prompt: np.ndarray
    images: tuple[Image, ...] = ()

    @property
    def lag(self) -> int:
        """Returns how far the RoPE position falls behind the token count: an image has fewer positions than tokens."""
        return sum(image.num_tokens - max(image.grid) for image in self.images)


def _with_distinct_images(requests: Sequence[Request]) -> list[np.ndarray]:
    """Gives each distinct image a negative token of its own, so that only the same image is a shared prefix."""
    prompts = []
    numbers: dict[str, int] = {}  # by digest
    for request in requests:
        prompt = request.prompt.copy() if request.images else request.prompt
        for image in request.images:
            number = numbers.setdefault(image.digest, len(numbers))
            prompt[image.start : image.end] = -1 - number
        prompts.append(prompt)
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
    """A request that is running."""

    generation: Generation
    random: np.random.Generator
    drafts: list[int] = field(default_factory=list)
    uniforms: list[float] = field(default_factory=list)  # one for each position, whether or not it was drafted
    draft_states: Any = None


class Scheduler:
    """Fills the groups' slots with requests, and follows each request to its end.

    Each group has `capacity` slots, and keeps its rows in the first of them, so that a stage works on slices of its
    caches. The slots of saved prefixes come after all the groups'.

    Args:
        requests: Those of this copy of the model.
        section: Gives the batch size, the seed and how prompts are prefilled.
        sampling: How tokens are drawn.
        context: The most tokens in a row, prompt and output.
        groups: How many are in flight at once.
        drafts: Tokens to draft in a round.
        samples_drafts: Whether drafts are sampled, and so need random numbers.
        stop_tokens: Those that end a row.
        finished: Is called with each generation as it ends.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        section: GenerateSection,
        sampling: Sampling,
        context: int,
        groups: int,
        drafts: int,
        samples_drafts: bool,
        stop_tokens: Collection[int],
        finished: Callable[[Generation], None],
    ) -> None:
        self.section = section
        self.sampling = sampling
        self.context = context
        self.drafts = drafts
        self.samples_drafts = samples_drafts
        self.stop_tokens = stop_tokens
        self.finished = finished
        self.generations = [Generation(request) for request in requests]
        self._rows: list[list[_Row]] = [[] for _ in range(groups)]

        prompts = _with_distinct_images(requests)
        self._pieces = deque(pieces(prompts, section.prefill_tokens, section.prefix_reuse))  # yet to be run
        self.capacity = min(section.batch_size, math.ceil(len(requests) / groups))
        self._first_saved = groups * self.capacity
        saved_states = max((piece.target + 1 for piece in self._pieces if piece.target is not None), default=0)
        self.slots = self._first_saved + saved_states

    def next_round(self, group: int, outcome: Outcome | None) -> Round | None:
        """Returns the group's next round from the outcome of its last, or None once it has no more work."""
        rows = self._rows[group]
        first_slot = group * self.capacity
        kept = self._advance(rows, outcome) if outcome else []
        moves = self._close_gaps(rows, first_slot)
        work = Round(group, first_slot, self.drafts, kept, moves)
        if rows:
            self._add_running_rows(work, rows)
        self._add_prompts(work, rows)
        return work if work.blocks else None

    def _advance(self, rows: list[_Row], outcome: Outcome) -> list[int]:
        """Gives each row its new tokens. Returns how many tokens of each row of the tentative block the caches keep."""
        kept = []
        all_states = [None] * len(rows) if outcome.draft_states is None else outcome.draft_states
        for row, verdict, drafts, states in zip(rows, outcome.verdicts, outcome.drafts, all_states, strict=True):
            generation = row.generation
            if generation.output:  # Otherwise the round ran the end of its prompt, which is not tentative.
                kept.append(1 + verdict.accepted)
            if row.drafts:
                generation.accepted.append(verdict.accepted)
            self._extend(generation, [*row.drafts[: verdict.accepted], verdict.token])
            row.drafts = drafts
            row.draft_states = states
            row.uniforms = row.uniforms[1 + verdict.accepted :]
        return kept

    def _extend(self, generation: Generation, tokens: list[int]) -> None:
        """Appends the tokens, up to one that finishes the generation."""
        for token in tokens:
            generation.output.append(token)
            if token in self.stop_tokens:
                generation.finish_reason = "stop"
            elif len(generation.output) == self.sampling.max_new_tokens or generation.length == self.context:
                generation.finish_reason = "length"
            if generation.finish_reason:
                self.finished(generation)
                return

    @staticmethod
    def _close_gaps(rows: list[_Row], first_slot: int) -> list[Move]:
        """Removes the finished rows, and moves the last running rows into their slots."""
        moves = []
        index = 0
        while index < len(rows):
            if rows[-1].generation.finish_reason:
                rows.pop()
                continue
            if rows[index].generation.finish_reason:
                last = rows.pop()
                rows[index] = last
                cached_tokens = last.generation.length - 1
                moves.append(Move(source=first_slot + len(rows), target=first_slot + index, length=cached_tokens))
            index += 1
        return moves

    def _add_running_rows(self, work: Round, rows: list[_Row]) -> None:
        """Adds one block, with each row's last token and its drafts."""
        width = 1 + self.drafts
        draws = [self._draw(row, at=index * width) for index, row in enumerate(rows)]
        tokens = [[row.generation.output[-1], *row.drafts] for row in rows]
        starts = [draw.position for draw in draws]
        lags = [draw.lag for draw in draws]
        work.draws.extend(draws)
        work.blocks.append(Block(work.first_slot, tokens, starts, is_tentative=True, lags=lags))

    def _add_prompts(self, work: Round, rows: list[_Row]) -> None:
        """Adds pieces of prompts in order, while the round has room for their tokens and the group for their rows."""
        budget = self.section.prefill_tokens
        while self._pieces:
            piece = self._pieces[0]
            lacks_a_slot = piece.target is None and len(rows) >= self.capacity
            if lacks_a_slot or piece.length > budget:
                return
            budget -= piece.length
            self._add_piece(self._pieces.popleft(), work, rows)

    def _add_piece(self, piece: Piece, work: Round, rows: list[_Row]) -> None:
        generation = self.generations[piece.prompt]
        generation.computed += piece.length
        request = generation.request
        ends_prompt = piece.target is None
        images = tuple(
            ImageSpan(piece.prompt, number, image.start, image.grid) for number, image in enumerate(request.images)
        )
        block = Block(
            slot=work.first_slot + len(rows) if piece.target is None else self._first_saved + piece.target,
            tokens=[request.prompt[piece.start : piece.stop].tolist()],
            starts=[piece.start],
            source=None if piece.source is None else self._first_saved + piece.source,
            following=None if ends_prompt else int(request.prompt[piece.stop]),
            images=images,
        )
        work.blocks.append(block)
        if ends_prompt:
            # A row has its own random numbers, so its output doesn't depend on the batch or the layout.
            row = _Row(generation, np.random.default_rng([self.section.seed, request.repeat, request.index]))
            rows.append(row)
            tokens_so_far = sum(added.size for added in work.blocks)
            work.draws.append(self._draw(row, at=tokens_so_far - 1))

    def _draw(self, row: _Row, at: int) -> Draw:
        """Returns all that the last stage needs to choose the row's next tokens. `at` is as in `Draw`."""
        sampling = self.sampling
        generation = row.generation
        request = generation.request
        if sampling.temperature:
            missing = 1 + len(row.drafts) - len(row.uniforms)
            row.uniforms = row.uniforms + row.random.random(missing).tolist()
        longest = min(len(request.prompt) + sampling.max_new_tokens, self.context)
        draw = Draw(
            at=at,
            position=generation.length - 1,
            drafts=row.drafts,
            uniforms=row.uniforms,
            generated=list(set(generation.output)) if sampling.presence_penalty else [],
            last=longest - 1,
            lag=request.lag,
        )
        if sampling.repetition_penalty != 1:
            seen = np.union1d(request.prompt, generation.output).astype(int).tolist()
            draw = draw._replace(seen=seen)
        if self.samples_drafts and self.drafts:
            judging, drafting = row.random.random((2, self.drafts)).tolist()
            draw = draw._replace(draft_states=row.draft_states, judging=judging, drafting=drafting)
        return draw
