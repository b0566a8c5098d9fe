"""Predicts from a training or validation pass how often decoding would accept each of the drafter's tokens."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.model.drafters.dflash2.selector import Selector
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
    stride = tokens // _MOST_CHAINS
    if stride % 2 == 0:
        stride += 1
    return max(TRAINING_STRIDE, stride)


class _Rows(NamedTuple):
    """The measured rows of one draft step in one micro-batch."""

    drafter: Tensor  # [n, hidden]
    teacher: Tensor  # [n, hidden]: the model's states that predict the same tokens
    origins: Tensor  # [n], as in `DraftStep`
    predecessors: Tensor | None  # likewise


class AcceptanceMeter:
    """Adds up `SUMS` for each draft step, in `sums`.

    Args:
        steps: The drafter's steps.
        device: Where the sums are kept.
        distribution: The temperature and cut-offs that decoding would sample with.
        stride: It measures one chain in so many. Above 1 it keeps the rows until `settle`, so that a training step
            reads the output projection only once more.
    """

    def __init__(self, steps: int, device: torch.device, distribution: Distribution, stride: int = 1) -> None:
        self.sums = torch.zeros(len(SUMS), steps, dtype=torch.float64, device=device)
        self._distribution = distribution
        self._stride = stride
        self._kept: list[list[_Rows]] = [[] for _ in range(steps)]
        self._projection: tuple[OutputLayer, Tensor, Selector | None] | None = None

    @torch.no_grad()
    def add(
        self,
        head: OutputLayer,
        weight: Tensor,
        drafts: Sequence[DraftStep],
        rows: Sequence[Tensor],
        teacher: Tensor,
        selector: Selector | None = None,
    ) -> None:
        """`rows` are each step's states for its targets, and `teacher` is the model's, for the whole sequence."""
        self._projection = (head, weight.detach(), selector)
        for kept, step, states in zip(self._kept, drafts, rows, strict=True):
            chosen = (step.origins % self._stride == 0).nonzero()[:, 0]
            on_device = chosen.to(states.device, non_blocking=True)
            teacher_states = teacher[step.teacher_rows[on_device]]
            predecessors = None if step.predecessors is None else step.predecessors[on_device]
            kept.append(_Rows(states[on_device], teacher_states, step.origins[chosen], predecessors))
        if self._stride == 1:
            self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        """Adds the kept rows to the sums. Call it before the weights change."""
        if not self._projection:
            return
        head, weight, selector = self._projection
        by_step = self._kept
        self._projection = None
        self._kept = [[] for _ in by_step]

        origins_by_step = []
        for kept in by_step:
            origins_by_step.append(torch.cat([rows.origins for rows in kept]))
        chains = chain_table(origins_by_step)
        if not len(chains):
            return
        drafter = torch.cat([rows.drafter for kept in by_step for rows in kept])
        teacher = torch.cat([rows.teacher for kept in by_step for rows in kept])
        chains = chains.to(drafter.device, non_blocking=True)
        if selector:
            predecessors = torch.cat([cast(Tensor, rows.predecessors) for kept in by_step for rows in kept])
            drafted, rates = selector.acceptance(drafter, predecessors, weight, teacher, self._distribution)
        else:
            drafted = head.likeliest(drafter, weight)
            rates = head.acceptance(drafter, weight, teacher, drafted, self._distribution)

        # Decoding reaches a step only through those before it, so a chain counts up to its first gap.
        reached = (chains >= 0).cumprod(1)
        self.sums[0] += reached.sum(0)
        self.sums[1:3] += (rates[:, chains].cumprod(-1) * reached).sum(1)
        if self._stride == 1:
            agrees = drafted == head.likeliest(teacher, weight)
            self.sums[3] += (agrees[chains] & (chains >= 0)).sum(0)
