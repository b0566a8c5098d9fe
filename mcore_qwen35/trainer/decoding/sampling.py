"""How tokens are drawn: the drafter's drafts, and the target's verdict on them.

The target's logits go through the penalties, temperature, top-k, top-p and min-p, in that order. They have a row for
each draw's last token, and then one for each of its drafts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.errors import RunError
from mcore_qwen35.kernels.sampling import candidates, tempered
from mcore_qwen35.model.cached.rounds import Candidates, Draw, Verdict
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.sampling import Sampling


def logits_of(stage: ModelChunk, hidden: Tensor, whose: str) -> Tensor:
    """Returns fp32 logits over the whole vocabulary. `whose` is "model" or "drafter", for the error."""
    logits = stage.output_layer.logits(hidden, stage.output_weight, gathered=True).float()
    _require_finite(logits, whose)
    return logits


def _require_finite(logits: Tensor, whose: str) -> None:
    if not logits.amax().isfinite():
        raise RunError(f"The {whose}'s logits are not finite, so decoding stops. Look for weights that are not.")


class DraftPicker:
    """Chooses one round's drafts: the likeliest tokens, or with a `temperature`, samples."""

    def __init__(self, stage: ModelChunk, draws: Sequence[Draw], temperature: float) -> None:
        self._stage = stage
        self._draws = draws
        self._temperature = temperature
        # Of the drafts that were sampled so far: their states, or for each its [draws, k] tokens and probabilities.
        self._states: Tensor | None = None
        self._candidates: list[Tensor] = []
        self._probabilities: list[Tensor] = []

    @property
    def draft_states(self) -> Tensor | list[Candidates] | None:
        """Returns, for each draw, what gives the distributions that its drafts were sampled from."""
        if not self._candidates:
            return self._states
        tokens = torch.stack(self._candidates, dim=1).cpu()
        probabilities = torch.stack(self._probabilities, dim=1).cpu()
        return [Candidates(*of_draw) for of_draw in zip(tokens, probabilities, strict=True)]

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns each draw's next [draws, n] drafts, from their [draws, n, hidden] states."""
        stage = self._stage
        rows = hidden.flatten(0, 1)
        if not self._temperature:
            return stage.output_layer.likeliest(rows, stage.output_weight).view(len(hidden), -1)
        first = 0 if self._states is None else self._states.shape[1]
        self._states = hidden if self._states is None else torch.cat([self._states, hidden], dim=1)
        end = self._states.shape[1]
        uniforms = [value for draw in self._draws for value in draw.drafting[first:end]]
        weights = tempered(logits_of(stage, rows, "drafter"), self._temperature)
        return _draw_from(weights, uniforms).view(len(hidden), -1)

    def among(self, candidates: Tensor, scores: Tensor) -> Tensor:
        """Returns each draw's next draft, which is one of its [draws, k] candidates. Their scores stand as logits."""
        if not self._temperature:
            return candidates.gather(1, scores.argmax(-1, keepdim=True))[:, 0]
        _require_finite(scores, "drafter")
        uniforms = [draw.drafting[len(self._candidates)] for draw in self._draws]
        weights = tempered(scores, self._temperature)
        self._candidates.append(candidates)
        self._probabilities.append(weights / weights.sum(-1, keepdim=True))
        return candidates.gather(1, _draw_from(weights, uniforms)[:, None])[:, 0]


def judge_greedy_drafts(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> list[Verdict]:
    """A draft x is accepted with the target's probability p(x), and otherwise gives way to a token from p without x.

    Drawing from p and comparing does just that, and makes the output the same as with no drafts.
    """
    tokens = iter(_draw_tokens(logits, draws, sampling).tolist())
    verdicts = []
    for draw in draws:
        drawn = [next(tokens) for _ in range(1 + len(draw.drafts))]
        accepted = _count_leading([draft == token for draft, token in zip(draw.drafts, drawn, strict=False)])
        verdicts.append(Verdict(accepted, drawn[accepted]))
    return verdicts


def judge_sampled_drafts(stage: ModelChunk, logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> list[Verdict]:
    """A draft x from q is accepted with the probability p(x) / q(x), or gives way to a token from max(p - q, 0)."""
    first_rows = []  # of each draw in the logits
    judging_rows: list[int] = []  # for each draft, the row that predicts it
    row = 0
    for draw in draws:
        first_rows.append(row)
        judging_rows += range(row, row + len(draw.drafts))
        row += 1 + len(draw.drafts)
    drafts = [token for draw in draws for token in draw.drafts]

    p = _probabilities(logits, draws, sampling)
    q = _draft_probabilities(stage, [draw for draw in draws if draw.drafts], sampling.temperature, logits.device)

    ratios = iter((p[judging_rows, drafts] / q[list(range(len(drafts))), drafts]).tolist())
    accepted = []
    for draw in draws:
        passes = [uniform < next(ratios) for uniform in draw.judging[: len(draw.drafts)]]
        accepted.append(_count_leading(passes))

    # The row after a draw's last draft stays p. It is drawn from when all the drafts are accepted.
    p[judging_rows] = (p[judging_rows] - q).clamp_(min=0)
    final_rows = [first + count for first, count in zip(first_rows, accepted, strict=True)]
    uniforms = [draw.uniforms[count] for draw, count in zip(draws, accepted, strict=True)]
    tokens = _draw_from(p[final_rows], uniforms).tolist()
    return [Verdict(count, token) for count, token in zip(accepted, tokens, strict=True)]


def _draft_probabilities(stage: ModelChunk, draws: Sequence[Draw], temperature: float, device: torch.device) -> Tensor:
    """Returns each draft's distribution over the vocabulary. Hidden states or candidates are much smaller to send."""
    if isinstance(draws[0].draft_states, Candidates):
        tokens = torch.cat([draw.draft_states.tokens for draw in draws]).to(device)
        probabilities = torch.cat([draw.draft_states.probabilities for draw in draws]).to(device)
        return probabilities.new_zeros(len(tokens), stage.architecture.vocab_size).scatter_(1, tokens, probabilities)
    states = torch.cat([draw.draft_states.to(device) for draw in draws])
    weights = tempered(logits_of(stage, states, "drafter"), temperature)
    return weights.div_(weights.sum(-1, keepdim=True))


def _count_leading(passes: list[bool]) -> int:
    """Returns how many are true before the first that is false."""
    return passes.index(False) if False in passes else len(passes)


def _draw_tokens(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """Returns a token for each row. It may change the logits."""
    _penalise(logits, draws, sampling)
    if not sampling.temperature:
        return logits.argmax(-1)
    weights, tokens = candidates(logits, sampling)
    uniforms = [value for draw in draws for value in draw.uniforms]
    columns = _draw_from(weights, uniforms)
    return columns if tokens is None else tokens.gather(1, columns[:, None])[:, 0]


def _probabilities(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """Returns the distributions that `_draw_tokens` draws from, at a temperature above 0."""
    _penalise(logits, draws, sampling)
    weights, tokens = candidates(logits, sampling)
    weights /= weights.sum(-1, keepdim=True)
    return weights if tokens is None else weights.new_zeros(logits.shape).scatter_(1, tokens, weights)


def _draw_from(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Draws a column of each row in proportion to its weight, by inverting the CDF. It overwrites `weights`."""
    cumulative = weights.cumsum_(-1)
    totals = cumulative[:, -1:]
    thresholds = torch.tensor(uniforms, dtype=cumulative.dtype).to(cumulative.device)[:, None] * totals
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0]


def _penalise(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> None:
    if sampling.repetition_penalty != 1:
        is_repeat = _present(logits, draws, [draw.seen for draw in draws])
        penalised = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
        logits.copy_(penalised.where(is_repeat, logits))
    if sampling.presence_penalty:
        is_generated = _present(logits, draws, [draw.generated for draw in draws])
        logits.sub_(is_generated.to(logits.dtype), alpha=sampling.presence_penalty)


def _present(logits: Tensor, draws: Sequence[Draw], earlier: Sequence[Sequence[int]]) -> Tensor:
    """Returns a mask like the logits of each draw's `earlier` tokens.

    A row also marks the drafts before it, since it is read only if those are accepted.
    """
    present = torch.zeros_like(logits, dtype=torch.bool)
    first = 0
    for draw, tokens in zip(draws, earlier, strict=True):
        rows = present[first : first + 1 + len(draw.drafts)]
        rows[:, list(tokens)] = True
        for number, token in enumerate(draw.drafts, start=1):
            rows[number:, token] = True
        first += len(rows)
    return present
