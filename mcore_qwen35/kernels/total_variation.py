"""The total variation (TV) distance between a drafter's distribution and its teacher's, and its losses over steps.

A draft that is sampled from q is accepted with the probability sum(min(p, q)), which is 1 - TV.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.norm import upcast


def _probabilities(logits: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    peak = (logits := upcast(logits)).amax(-1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    total = logits.sub_(peak).exp_().sum(-1, keepdim=True)
    if group:
        dist.all_reduce(total, group=group)
    return logits.div_(total)


def distances_and_gradient(
    logits: Tensor, taught: Tensor, group: dist.ProcessGroup | None, differentiates: bool
) -> Tensor:
    """Returns each row's distance. If it `differentiates`, each row of `logits` becomes that distance's gradient.

    Both are [tokens, vocabulary], or this rank's equal share of the columns in `group`, and both are overwritten.
    """
    own, wanted = _probabilities(logits, group), _probabilities(taught, group)
    shortfall = wanted.sub_(own).clamp_(min=0)
    distances = shortfall.sum(-1)
    lacking = shortfall.sign_().mul_(own)  # the drafter's mass on the tokens that it underrates
    sums = torch.stack([distances, lacking.sum(-1)])
    if group:
        dist.all_reduce(sums, group=group)
    if differentiates:
        logits.copy_(own.mul_(sums[1, :, None]).sub_(lacking))
    return sums[0]


def chain_losses(distances: Tensor, scales: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the chance that a chain is rejected by each step, and the gradient of `sum(scales * chances)`.

    All are [chains, steps]. A step that isn't `present` has no loss, and counts as accepted for those after it.
    """
    accepted, steps = 1 - distances * present, present.shape[1]
    is_own = torch.eye(steps, dtype=torch.bool, device=present.device)
    # [chain, step, k] is the product up to k without the step's own factor, which may be 0 and so can't be divided out.
    others = accepted[:, None].masked_fill(is_own, 1).cumprod(-1).triu()
    return (1 - accepted.cumprod(-1)) * present, (others * (scales * present)[:, None]).sum(-1) * present
