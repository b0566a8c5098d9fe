"""Predicts from a training or validation pass how often decoding would accept each of the drafter's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.model.microbatch import DraftStep, chain_table
from mcore_qwen35.model.output_layer import OutputLayer

# Training measures one chain in so many. It is prime, so that the places move from one sequence to the next.
TRAINING_STRIDE = 127
# This many give a rate to within 0.01, and bound the memory of the rows that a step keeps.
_MOST_CHAINS = 4096
# The rows of a meter's sums. The middle two are for sampled drafts and for the likeliest ones.
SUMS = ("chains", "acceptance", "greedy_draft_acceptance", "agreement")


def training_stride(tokens: int) -> int:
    """Returns an odd stride for a global batch of so many tokens. It is the same in any layout."""
    return max(TRAINING_STRIDE, tokens // _MOST_CHAINS | 1)


class AcceptanceMeter:
    """With a `stride`, it keeps its rows until `settle`, so that a step reads the output projection only once more."""

    def __init__(self, steps: int, device: torch.device, distribution: Distribution, stride: int = 1) -> None:
        self._distribution = distribution
        self.sums, self._stride = torch.zeros(len(SUMS), steps, dtype=torch.float64, device=device), stride
        self._kept: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in range(steps)]
        self._projection: tuple[OutputLayer, Tensor] | None = None

    @torch.no_grad()
    def add(
        self, head: OutputLayer, weight: Tensor, drafts: Sequence[DraftStep], rows: Sequence[Tensor], teacher: Tensor
    ) -> None:
        """`rows` are each step's states for its targets, and `teacher` is the model's, for the whole sequence."""
        self._projection = head, weight.detach()
        for kept, step, states in zip(self._kept, drafts, rows, strict=True):
            chosen = (step.origins % self._stride == 0).nonzero()[:, 0]
            at = chosen.to(states.device, non_blocking=True)
            kept.append((states[at], teacher[step.teacher_rows[at]], step.origins[chosen]))
        if self._stride == 1:
            self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        """Adds the kept rows to the sums. Call it before the weights change."""
        if not self._projection:
            return
        (head, weight), by_step = self._projection, self._kept
        self._projection, self._kept = None, [[] for _ in by_step]
        chains = chain_table([torch.cat([origins for *_, origins in kept]) for kept in by_step])
        if not len(chains):
            return
        own, teacher = (torch.cat([parts[side] for kept in by_step for parts in kept]) for side in (0, 1))
        chains, drafted = chains.to(own.device, non_blocking=True), head.likeliest(own, weight)
        # Decoding reaches a step only through those before it, so a chain counts up to its first gap.
        reached = (chains >= 0).cumprod(1)
        rates = head.acceptance(own, weight, teacher, drafted, self._distribution)
        self.sums[0] += reached.sum(0)
        self.sums[1:3] += (rates[:, chains].cumprod(-1) * reached).sum(1)
        if self._stride == 1:
            self.sums[3] += ((drafted == head.likeliest(teacher, weight))[chains] & (chains >= 0)).sum(0)
