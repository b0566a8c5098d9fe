"""DFlash2's candidate selector: its scores, its loss, and how often its drafts are accepted.

A slot's candidates are the `top_k` tokens with the highest logits. A candidate's score is its logit plus a transition
score, which depends on the token before it: the anchor, or the last slot's draft. Training takes that predecessor from
the data, since decoding uses a slot only if all drafts before it were right.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.candidates import token_logits, token_probabilities, top_tokens
from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.kernels.norm import upcast
from mcore_qwen35.kernels.sampling import tempered
from mcore_qwen35.model.output_layer import LossTerm, OutputLayer


class SelectorWeights(NamedTuple):
    predecessor_codebook: Tensor  # [vocabulary, rank]
    successor_codebook: Tensor  # [vocabulary, rank]
    hidden_projection: Tensor  # [rank, hidden]


@dataclass(frozen=True)
class Selector:
    """In its methods, `hidden` is the drafter's [rows, hidden] output, and `weight` is the matrix of `head`.

    All TP ranks have all the rows, and get the same results.
    """

    weights: SelectorWeights
    head: OutputLayer
    top_k: int
    loss_alpha: float

    def with_weights(self, weights: Sequence[Tensor]) -> "Selector":
        return replace(self, weights=SelectorWeights(*weights))

    def candidates(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the tokens of each row's candidates, as [rows, top_k]. Neither has a gradient."""
        return top_tokens(hidden, weight, self.top_k, self.head.tp_group, self.head.padding)

    def transition_scores(self, hidden: Tensor, predecessors: Tensor, candidates: Tensor) -> Tensor:
        """Returns what the [rows] predecessors add to the logits of the [rows, top_k] candidates."""
        gate = F.linear(hidden, self.weights.hidden_projection)
        queries = gate * F.embedding(predecessors, self.weights.predecessor_codebook)
        keys = F.embedding(candidates, self.weights.successor_codebook)
        return upcast(torch.bmm(keys, queries[:, :, None])[:, :, 0])

    def loss(self, terms: Sequence[LossTerm], predecessors: Sequence[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns its part of the objective, and each slot's unscaled sum of losses. Both include `loss_alpha`.

        With labels, a row's loss is the cross-entropy over its candidates, or 0 if the label is none of them. With a
        teacher, it is the KL divergence from the teacher's distribution over the candidates.
        """
        group = self.head.tp_group
        hidden = torch.cat([term.hidden for term in terms])
        targets = torch.cat([term.targets for term in terms])
        _, candidates = self.candidates(hidden, weight)
        logits = token_logits(hidden, weight, candidates, group)
        transitions = self._transition_scores_once(hidden, torch.cat(list(predecessors)), candidates)
        log_q = (logits + transitions).log_softmax(-1)

        if targets.is_floating_point():
            log_p = token_logits(targets.detach(), weight, candidates, group).log_softmax(-1)
            losses = (log_p.exp() * (log_p - log_q)).sum(-1)
        else:
            is_label = candidates == targets[:, None]
            losses = -(log_q * is_label).sum(-1)
        losses = losses * self.loss_alpha
        if terms[0].weights is not None:
            losses = losses * torch.cat([cast(Tensor, term.weights) for term in terms])

        by_slot = losses.split([len(term.hidden) for term in terms])
        sums = [of_slot.sum() for of_slot in by_slot]
        scaled_sums = [total * term.scale for total, term in zip(sums, terms, strict=True)]
        return torch.stack(scaled_sums).sum(), torch.stack(sums).detach()

    def _transition_scores_once(self, hidden: Tensor, predecessors: Tensor, candidates: Tensor) -> Tensor:
        """Every TP rank computes the whole gradient, so one that the ranks go on to sum is divided by their number.

        They always sum the gradient of `hidden`. They sum the weights' with sequence parallelism, and else average it.
        """
        tp_size = self.head.tp_group.size()
        if self.head.sequence_parallel:
            return _with_gradient_divided(self.transition_scores(hidden, predecessors, candidates), tp_size)
        return self.transition_scores(_with_gradient_divided(hidden, tp_size), predecessors, candidates)

    @torch.no_grad()
    def acceptance(
        self, hidden: Tensor, predecessors: Tensor, weight: Tensor, teacher: Tensor, distribution: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's greedy draft, and the [2, rows] chances that a sampled draft and that one are accepted."""
        logits, candidates = self.candidates(hidden, weight)
        scores = logits + self.transition_scores(hidden, predecessors, candidates)
        best = scores.argmax(-1, keepdim=True)
        p = token_probabilities(teacher, weight, candidates, distribution, self.head.tp_group, self.head.padding)
        of_greedy = p.gather(1, best)[:, 0]
        of_sampled = of_greedy
        if distribution.temperature:
            q = tempered(scores, distribution.temperature)
            q /= q.sum(-1, keepdim=True)
            of_sampled = torch.minimum(p, q).sum(-1)
        return candidates.gather(1, best)[:, 0], torch.stack([of_sampled, of_greedy])


def _with_gradient_divided(x: Tensor, divisor: int) -> Tensor:
    if divisor == 1 or not x.requires_grad:
        return x
    alias = x.view_as(x)  # The hook must not reach the gradients of other uses of `x`.
    alias.register_hook(lambda gradient: gradient / divisor)
    return alias
