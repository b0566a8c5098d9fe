"""Turns logits into tokens: presence penalty, temperature, top-k and top-p, in that order, as vLLM does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.config.decoding import Sampling
from mcore_qwen35.model.cached.rounds import Draw


def draw_tokens(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """It may change the logits, which have a row for each draw's last token and for each of its drafts."""
    if sampling.presence_penalty:
        _penalise(logits, draws, sampling.presence_penalty)
    if not sampling.temperature:
        return logits.argmax(-1)
    weights, tokens = _candidates(logits, sampling)
    chosen = draw_from(weights, [value for draw in draws for value in draw.uniforms])
    return chosen if tokens is None else tokens.gather(1, chosen[:, None])[:, 0]


def probabilities(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """Returns the distributions that `draw_tokens` draws from, at a temperature above 0."""
    if sampling.presence_penalty:
        _penalise(logits, draws, sampling.presence_penalty)
    weights, tokens = _candidates(logits, sampling)
    weights /= weights.sum(-1, keepdim=True)
    return weights if tokens is None else weights.new_zeros(logits.shape).scatter_(1, tokens, weights)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Returns weights in proportion to the probabilities."""
    return ((logits - logits.amax(-1, keepdim=True)).double() / temperature).exp_()


def draw_from(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Returns a column of each row, and overwrites `weights`."""
    total = weights.cumsum_(-1)
    drawn = torch.tensor(uniforms, dtype=total.dtype).to(total.device)[:, None] * total[:, -1:]
    return torch.searchsorted(total, drawn, right=True)[:, 0]


def _candidates(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Returns each row's weights, and their tokens if they are not the whole vocabulary in order."""
    tokens = None
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    weights = tempered(logits, sampling.temperature)
    if sampling.top_p < 1:
        total = weights.cumsum(-1)
        weights[:, 1:] *= total[:, :-1] < total[:, -1:] * sampling.top_p
    return weights, tokens


def _penalise(logits: Tensor, draws: Sequence[Draw], penalty: float) -> None:
    """A row counts the drafts before it as generated, since it is read only if they are accepted."""
    present, first = torch.zeros_like(logits, dtype=torch.bool), 0
    for draw in draws:
        rows = present[first : first + 1 + len(draw.drafts)]
        rows[:, draw.generated] = True
        for number, token in enumerate(draw.drafts, start=1):
            rows[number:, token] = True
        first += len(rows)
    logits.sub_(present.to(logits.dtype), alpha=penalty)
