"""The distribution that decoding draws from, and how often it would accept a drafter's token."""

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels.cross_entropy import block_tokens, without_padding
from mcore_qwen35.kernels.distribution import Distribution


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Returns weights in proportion to the probabilities."""
    return ((logits - logits.amax(-1, keepdim=True)).double() / temperature).exp_()


def _top_k(distribution: Distribution, vocabulary: int) -> int:
    return min(distribution.top_k, vocabulary) if distribution.top_k else vocabulary


def candidates(logits: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor | None]:
    """Returns the weights of the tokens that each row may draw, and their columns, or None for all in order."""
    columns = None
    if distribution.top_k or distribution.top_p < 1:
        logits, columns = logits.topk(_top_k(distribution, logits.shape[1]))
    weights = tempered(logits, distribution.temperature)
    if distribution.top_p < 1:
        # A token stays if the likelier ones weigh less than top_p of the whole.
        cumulative = weights.cumsum(-1)
        weights[:, 1:] *= cumulative[:, :-1] < cumulative[:, -1:] * distribution.top_p
    if distribution.min_p:
        weights *= weights >= distribution.min_p  # The likeliest token weighs 1.
    return weights, columns


@torch.no_grad()
def acceptance_rates(
    hidden: Tensor,
    weight: Tensor,
    teacher: Tensor,
    drafted: Tensor,
    distribution: Distribution,
    group: dist.ProcessGroup,
    padding: int,
) -> Tensor:
    """Returns [2, tokens]: the chance that a sampled draft is accepted, and that the token `drafted` is.

    As in decoding, the teacher's distribution is cut, and the drafter's is only tempered.

    Args:
        hidden: The drafter's [tokens, hidden] states.
        weight: This rank's equal share in `group` of the output projection's rows.
        teacher: The model's states for the same tokens.
        drafted: The drafter's likeliest tokens.
        distribution: How the model samples.
        group: The TP group.
        padding: How many of the last rows of `weight` stand for no token.
    """
    is_greedy = distribution.temperature == 0
    if is_greedy:
        distribution = Distribution(top_k=1)
    kept = _top_k(distribution, len(weight))
    # With no top-k, a block's rows are gathered whole, and are held several times in 8 bytes an element.
    divisor = 8 if distribution.top_k else 32 * group.size()
    rows = max(1, block_tokens(weight) // divisor)
    rates = []
    blocks = zip(hidden.split(rows), teacher.split(rows), drafted.split(rows), strict=True)
    for drafter_block, teacher_block, tokens in blocks:
        teacher_logits, columns = without_padding(teacher_block @ weight.T, padding).topk(kept)
        drafter_logits = without_padding(drafter_block @ weight.T, padding).float().div_(distribution.temperature)
        log_sum = gathered(drafter_logits.logsumexp(-1, keepdim=True), group).logsumexp(-1, keepdim=True)
        # From here on, a column is one of any rank's likeliest tokens under the teacher. The drafter's probabilities
        # are q, and the teacher's are p.
        q = gathered((drafter_logits.gather(1, columns) - log_sum).exp_(), group)
        is_drafted = gathered(columns + group.rank() * len(weight), group) == tokens[:, None]
        p, chosen = candidates(gathered(teacher_logits, group).float(), distribution)
        p /= p.sum(-1, keepdim=True)
        if chosen is not None:
            q = q.gather(1, chosen)
            is_drafted = is_drafted.gather(1, chosen)
        of_likeliest = (p * is_drafted).sum(-1)
        of_sampled = of_likeliest if is_greedy else torch.minimum(p, q).sum(-1)
        rates.append(torch.stack([of_sampled, of_likeliest]))
    return torch.cat(rates, dim=1)


def gathered(columns: Tensor, group: dist.ProcessGroup) -> Tensor:
    """All-gathers along the columns."""
    if group.size() == 1:
        return columns
    by_rank = [torch.empty_like(columns) for _ in range(group.size())]
    dist.all_gather(by_rank, columns.contiguous(), group)
    return torch.cat(by_rank, dim=1)
