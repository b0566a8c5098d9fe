"""Turns logits into tokens: the penalties, temperature, top-k, top-p and min-p, in that order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.kernels.sampling import candidates
from mcore_qwen35.model.cached.rounds import Draw
from mcore_qwen35.trainer.config.sampling import Sampling


def draw_tokens(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """It may change the logits, which have a row for each draw's last token and for each of its drafts."""
    _penalise(logits, draws, sampling)
    if not sampling.temperature:
        return logits.argmax(-1)
    weights, tokens = candidates(logits, sampling)
    chosen = draw_from(weights, [value for draw in draws for value in draw.uniforms])
    return chosen if tokens is None else tokens.gather(1, chosen[:, None])[:, 0]


def probabilities(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> Tensor:
    """Returns the distributions that `draw_tokens` draws from, at a temperature above 0."""
    _penalise(logits, draws, sampling)
    weights, tokens = candidates(logits, sampling)
    weights /= weights.sum(-1, keepdim=True)
    return weights if tokens is None else weights.new_zeros(logits.shape).scatter_(1, tokens, weights)


def draw_from(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Returns a column of each row, and overwrites `weights`."""
    total = weights.cumsum_(-1)
    drawn = torch.tensor(uniforms, dtype=total.dtype).to(total.device)[:, None] * total[:, -1:]
    return torch.searchsorted(total, drawn, right=True)[:, 0]


def _penalise(logits: Tensor, draws: Sequence[Draw], sampling: Sampling) -> None:
    if sampling.repetition_penalty != 1:
        is_repeat = _present(logits, draws, [draw.seen for draw in draws])
        penalised = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
        logits.copy_(penalised.where(is_repeat, logits))
    if sampling.presence_penalty:
        is_generated = _present(logits, draws, [draw.generated for draw in draws])
        logits.sub_(is_generated.to(logits.dtype), alpha=sampling.presence_penalty)


def _present(logits: Tensor, draws: Sequence[Draw], earlier: Sequence[Sequence[int]]) -> Tensor:
    """Marks each draw's `earlier` tokens. A row has the drafts before it too: it is read only if they are accepted."""
    present = torch.zeros_like(logits, dtype=torch.bool)
    first = 0
    for draw, tokens in zip(draws, earlier, strict=True):
        rows = present[first : first + 1 + len(draw.drafts)]
        rows[:, list(tokens)] = True
        for number, token in enumerate(draw.drafts, start=1):
            rows[number:, token] = True
        first += len(rows)
    return present
