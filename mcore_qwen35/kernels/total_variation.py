"""The total variation (TV) distance between a drafter's distribution and its teacher's, and its losses over steps.

A draft that is sampled from q is accepted with the probability sum(min(p, q)), which is 1 - TV.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.norm import upcast


def _probabilities(logits: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns the softmax over a vocabulary that is sharded in `group`. fp32 logits are overwritten with it."""
    logits = upcast(logits)
    peak = logits.amax(-1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    exponentials = logits.sub_(peak).exp_()
    total = exponentials.sum(-1, keepdim=True)
    if group:
        dist.all_reduce(total, group=group)
    return exponentials.div_(total)


def distances_and_gradient(
    logits: Tensor, teacher_logits: Tensor, group: dist.ProcessGroup | None, needs_gradient: bool
) -> Tensor:
    """Returns each row's distance. With `needs_gradient`, each row of `logits` becomes that distance's gradient.

    Both are [tokens, vocabulary], or this rank's equal shard of the columns in `group`, and both are overwritten.
    """
    q = _probabilities(logits, group)
    p = _probabilities(teacher_logits, group)
    shortfall = p.sub_(q).clamp_(min=0)
    distances = shortfall.sum(-1)
    underrated = shortfall.sign_().mul_(q)  # q where it is below p, and 0 elsewhere
    sums = torch.stack([distances, underrated.sum(-1)])
    if group:
        dist.all_reduce(sums, group=group)
    if needs_gradient:
        underrated_mass = sums[1, :, None]
        logits.copy_(q.mul_(underrated_mass).sub_(underrated))
    return sums[0]


def chain_losses(distances: Tensor, scales: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the chance that a chain is rejected by each step, and the gradient of `sum(scales * chances)`.

    All are [chains, steps]. A step that isn't `present` has no loss, and counts as accepted for those after it.
    """
    accepted = 1 - distances * present
    steps = present.shape[1]
    is_own_step = torch.eye(steps, dtype=torch.bool, device=present.device)
    # [chain, step, k] is the product up to k without the step's own factor, which may be 0 and so can't be divided out.
    others_accepted = accepted[:, None].masked_fill(is_own_step, 1).cumprod(-1).triu()
    losses = (1 - accepted.cumprod(-1)) * present
    loss_weights = (scales * present)[:, None]
    d_distances = (others_accepted * loss_weights).sum(-1) * present
    return losses, d_distances
