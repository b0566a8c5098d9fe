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
    tokens = None
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    total = ((logits - logits.amax(-1, keepdim=True)).double() / sampling.temperature).exp_().cumsum_(-1)
    mass = total[:, -1:]
    if sampling.top_p < 1:
        mass = total.gather(1, torch.searchsorted(total, mass * sampling.top_p))
    uniforms = torch.tensor([[value] for draw in draws for value in draw.uniforms], dtype=total.dtype)
    chosen = torch.searchsorted(total, uniforms.to(total.device) * mass, right=True)
    return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]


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
