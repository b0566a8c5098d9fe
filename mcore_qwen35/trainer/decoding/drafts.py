"""How drafts are chosen from the drafter's states, and how the target judges them."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from mcore_qwen35.errors import RunError
from mcore_qwen35.kernels.sampling import tempered
from mcore_qwen35.model.cached.rounds import Draw, Verdict
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.sampling import Sampling
from mcore_qwen35.trainer.decoding.sampling import draw_from, draw_tokens, probabilities


def logits_of(stage: ModelChunk, hidden: Tensor, whose: str) -> Tensor:
    logits = stage.output_layer.logits(hidden, stage.output_weight, gathered=True).float()
    if not logits.amax().isfinite():
        raise RunError(f"The {whose}'s logits are not finite, so decoding stops. Look for weights that are not.")
    return logits


class DraftPicker:
    """Chooses one round's drafts: the likeliest tokens, or with a `temperature`, samples."""

    def __init__(self, stage: ModelChunk, draws: Sequence[Draw], temperature: float) -> None:
        self._stage, self._draws, self._temperature = stage, draws, temperature
        self.states: Tensor | None = None  # of the drafts that were sampled so far

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns each draw's next [draws, n] drafts, from their [draws, n, hidden] states."""
        stage, rows = self._stage, hidden.flatten(0, 1)
        if not self._temperature:
            return stage.output_layer.likeliest(rows, stage.output_weight).view(len(hidden), -1)
        first = 0 if self.states is None else self.states.shape[1]
        self.states = hidden if self.states is None else torch.cat([self.states, hidden], dim=1)
        uniforms = [value for draw in self._draws for value in draw.drafting[first : self.states.shape[1]]]
        return draw_from(tempered(logits_of(stage, rows, "drafter"), self._temperature), uniforms).view(len(hidden), -1)


def judge_greedy_drafts(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> list[Verdict]:
    """A draft x is accepted with the target's probability p(x), and otherwise gives way to a token from p without x.

    Drawing from p and comparing does just that, and makes the output the same as with no drafts.
    """
    tokens, verdicts = iter(draw_tokens(logits, draws, sampling).tolist()), []
    for draw in draws:
        drawn = [next(tokens) for _ in range(1 + len(draw.drafts))]
        accepted = len(list(takewhile(bool, map(int.__eq__, draw.drafts, drawn))))
        verdicts.append(Verdict(accepted, drawn[accepted]))
    return verdicts


def judge_sampled_drafts(stage: ModelChunk, logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> list[Verdict]:
    """A draft x from q is accepted with the probability p(x) / q(x), and else gives way to a token from max(p - q, 0).

    q is computed again from the drafter's states, which are a small part of its size to send.
    """
    target = probabilities(logits, draws, sampling)
    starts = [0, *accumulate(1 + len(draw.drafts) for draw in draws)]
    rows = [start + ahead for start, draw in zip(starts, draws, strict=False) for ahead in range(len(draw.drafts))]
    states = torch.cat([draw.draft_states.to(logits.device) for draw in draws if draw.drafts])
    drafter = tempered(logits_of(stage, states, "drafter"), sampling.temperature)
    drafter /= drafter.sum(-1, keepdim=True)
    tokens = [token for draw in draws for token in draw.drafts]
    ratios = iter((target[rows, tokens] / drafter[list(range(len(rows))), tokens]).tolist())
    verdicts = [[uniform < next(ratios) for uniform in draw.judging[: len(draw.drafts)]] for draw in draws]
    counts = [[*held, False].index(False) for held in verdicts]
    target[rows] = (target[rows] - drafter).clamp_(min=0)
    remaining = target[[start + count for start, count in zip(starts, counts, strict=False)]]
    drawn = draw_from(remaining, [draw.uniforms[count] for draw, count in zip(draws, counts, strict=True)])
    return list(map(Verdict, counts, drawn.tolist()))
