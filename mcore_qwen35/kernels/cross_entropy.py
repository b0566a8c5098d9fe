"""The output projection and its loss in one, a few tokens at a time, so that the logits are never all held.

The loss is a weighted sum, so each block's gradients are known as soon as its logits are. They are taken then:
three matrix products in all, where recomputing the logits in the backward pass would make four.
"""

from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.kernels import total_variation
from mcore_qwen35.kernels.main_grad import as_leaf, main_grad_of
from mcore_qwen35.kernels.norm import upcast

# Each block reads and writes the whole weight gradient, so a GPU needs larger blocks than a CPU to stay compute-bound.
_BLOCK_LOGITS = {"cpu": 2**22, "cuda": 2**29}
_MIN_BLOCK_TOKENS = 128
_PADDING_LOGIT = -1e9  # Its probability is just 0, and a product with that is too, as it wouldn't be with -inf.
_HAS_TRITON = find_spec("triton") is not None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scales: Tensor,
    group: dist.ProcessGroup | None = None,
    backward_scale: float | Tensor | None = None,
    padding: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns `sum(scales * losses)`, which is differentiable, and the [tokens] losses, which are not.

    hidden: [tokens, hidden], supervised tokens only. weight: [vocabulary, hidden], or this rank's equal share of
    its rows in `group`; the gradient of `hidden` is then this rank's part of a sum. targets: [tokens] labels, or a
    teacher's [tokens, hidden] states, and then a loss is the KL divergence from the teacher's distribution, which
    gets no gradient. `backward_scale` promises one backward pass, with that gradient for the sum. A weight that has a
    `main_grad` then gets its gradient there, at once. The last `padding` rows of `weight` stand for no token.
    """
    group = group if group is not None and group.size() > 1 else None
    return _LinearCrossEntropy.apply(
        hidden, weight, targets.detach(), scales, group, torch.is_grad_enabled(), backward_scale, padding, None
    )


def linear_total_variation(
    hidden: Tensor,
    weight: Tensor,
    teacher: Tensor,
    scales: Tensor,
    present: Tensor,
    group: dist.ProcessGroup | None = None,
    backward_scale: float | Tensor | None = None,
    padding: int = 0,
) -> tuple[Tensor, Tensor]:
    """It is `linear_cross_entropy` with a teacher, but a loss is the chance that this draft or an earlier is rejected.

    present: [chains, steps]. The tokens are its entries, a chain after another. With one step, a loss is the total
    variation distance.
    """
    group, training = group if group is not None and group.size() > 1 else None, torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(
        hidden, weight, teacher.detach(), scales, group, training, backward_scale, padding, present
    )


def without_padding(logits: Tensor, padding: int) -> Tensor:
    """Makes the last `padding` tokens impossible, in place."""
    if padding:
        logits[..., -padding:].fill_(_PADDING_LOGIT)
    return logits


def token_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, group: dist.ProcessGroup | None = None, padding: int = 0
) -> Tensor:
    """Returns the [tokens] losses, which are differentiable. The backward pass computes the logits again."""
    return _TokenLosses.apply(hidden, weight, labels, group, padding)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, group: dist.ProcessGroup | None, padding: int
    ) -> Tensor:
        ctx.group, ctx.padding = group, padding
        ctx.save_for_backward(hidden, weight, labels)
        return linear_cross_entropy(hidden, weight, labels, hidden.new_ones(len(hidden)), group, padding=padding)[1]

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        *saved, labels = ctx.saved_tensors
        hidden, weight = map(as_leaf, saved)
        with torch.enable_grad():
            total, _ = linear_cross_entropy(hidden, weight, labels, d_losses, ctx.group, 1.0, ctx.padding)
        total.backward()
        return hidden.grad, weight.grad, None, None, None


@torch.no_grad()
def linear_argmax(hidden: Tensor, weight: Tensor, group: dist.ProcessGroup | None = None, padding: int = 0) -> Tensor:
    """Returns each row's likeliest token; of equals, the first."""
    blocks = [without_padding(block @ weight.T, padding).max(-1) for block in hidden.split(block_tokens(weight))]
    peaks, tokens = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    if group is None or group.size() == 1:
        return tokens
    best = upcast(peaks).clone()
    dist.all_reduce(best, dist.ReduceOp.MAX, group)
    tokens = (tokens + group.rank() * len(weight)).where(peaks == best, group.size() * len(weight))
    dist.all_reduce(tokens, dist.ReduceOp.MIN, group)
    return tokens


@torch.no_grad()
def linear_distances(
    hidden: Tensor, weight: Tensor, teacher: Tensor, group: dist.ProcessGroup | None = None, padding: int = 0
) -> Tensor:
    """Returns each row's total variation distance. Both sides' logits together take the memory of one block."""
    ones, half = hidden.new_ones(len(hidden), dtype=torch.float32), block_tokens(weight) // 2
    parts = zip(hidden.split(half), teacher.split(half), ones.split(half), strict=True)
    return torch.cat(
        [
            linear_total_variation(own, weight, taught, scales, scales.bool()[:, None], group, None, padding)[1]
            for own, taught, scales in parts
        ]
    )


def block_tokens(weight: Tensor) -> int:
    tokens = _BLOCK_LOGITS.get(weight.device.type, 0) // len(weight)
    return max(1, tokens // _MIN_BLOCK_TOKENS) * _MIN_BLOCK_TOKENS


def _below_peak(logits: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Subtracts each row's largest logit, in place."""
    peak = logits.amax(-1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    return logits.sub_(peak)


class _Labels:
    """A distribution with all of its mass on one token. Like `_Teacher`, it holds this rank's share of a block's."""

    def __init__(self, labels: Tensor, columns: int, group: dist.ProcessGroup | None) -> None:
        local = (labels - (group.rank() * columns if group else 0))[:, None]
        self.is_mine, self.index = (local >= 0) & (local < columns), local.clamp(0, columns - 1)

    def mean_log_ratio(self, logits: Tensor) -> Tensor:
        """Returns the sum of p * (logits - log p)."""
        return logits.gather(1, self.index) * self.is_mine

    def subtract_from(self, values: Tensor, times: Tensor) -> Tensor:
        return values.scatter_add_(1, self.index, -times * self.is_mine)


class _Teacher:
    def __init__(self, logits: Tensor, group: dist.ProcessGroup | None) -> None:
        self.log = _below_peak(upcast(logits), group)
        self.probabilities = self.log.exp()
        total = self.probabilities.sum(-1, keepdim=True)
        if group:
            dist.all_reduce(total, group=group)
        self.probabilities.div_(total)
        self.log.sub_(total.log())

    def mean_log_ratio(self, logits: Tensor) -> Tensor:
        return -self.log.sub_(logits).mul_(self.probabilities).sum(-1, keepdim=True)

    def subtract_from(self, values: Tensor, times: Tensor) -> Tensor:
        return values.addcmul_(self.probabilities, times, value=-1)


def _eager_losses(
    narrow: Tensor, targets: Tensor, group: dist.ProcessGroup | None, differentiates: bool
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and a divisor. If it `differentiates`, `narrow` becomes the gradient times that."""
    logits = _below_peak(upcast(narrow), group)
    wanted = _Teacher(targets, group) if targets.is_floating_point() else _Labels(targets, logits.shape[1], group)
    picked = wanted.mean_log_ratio(logits)
    sums = torch.stack([logits.exp_().sum(-1, keepdim=True), picked])
    if group:
        dist.all_reduce(sums, group=group)
    total, picked = sums
    if differentiates:
        narrow.copy_(wanted.subtract_from(logits, total))
    return (total.log() - picked)[:, 0], total


def _block_losses(
    logits: Tensor,
    wanted: Tensor,
    scales: Tensor,
    present: Tensor | None,
    group: dist.ProcessGroup | None,
    differentiates: bool,
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and a [rows, 1] factor. The objective's gradient is left in `logits`, but for that."""
    distances_and_gradient, is_fused = total_variation.distances_and_gradient, logits.is_cuda and _HAS_TRITON
    if is_fused:
        from mcore_qwen35.kernels.triton_loss import distances_and_gradient, losses_and_gradient
    if present is not None:
        distances = distances_and_gradient(logits, wanted, group, differentiates)
        losses, factor = total_variation.chain_losses(distances.view_as(present), scales.view_as(present), present)
        return losses.flatten(), factor.view(-1, 1)
    if is_fused:
        return losses_and_gradient(logits, wanted, group, differentiates), scales[:, None]
    losses, divisor = _eager_losses(logits, wanted, group, differentiates)
    return losses, scales[:, None] / divisor


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """The first product overwrites `total`, which need not be zeroed."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=0 if is_first else 1, out=total)
    elif is_first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scales: Tensor,
        group: dist.ProcessGroup | None,
        training: bool,
        backward_scale: float | Tensor | None,
        padding: int,
        present: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        tokens, vocabulary = len(hidden), len(weight)
        wide = torch.promote_types(hidden.dtype, torch.float32)
        d_hidden = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        allocate = torch.empty_like if tokens else torch.zeros_like
        main_grad = main_grad_of(weight) if training and backward_scale is not None else None
        d_weight = (
            allocate(weight, dtype=wide) if training and ctx.needs_input_grad[1] and main_grad is None else main_grad
        )
        differentiates = d_hidden is not None or d_weight is not None
        losses = hidden.new_empty(tokens, dtype=wide)
        # A step's gradient depends on its whole chain, so a block holds whole chains.
        steps = 1 if present is None else present.shape[1]
        size = block_tokens(weight) // steps * steps
        buffer = hidden.new_empty(min(size, tokens), vocabulary)

        for start in range(0, tokens, size):
            rows = slice(start, start + size)
            logits = without_padding(torch.mm(hidden[rows], weight.T, out=buffer[: min(size, tokens - start)]), padding)
            wanted = targets[rows]
            if wanted.is_floating_point():
                wanted = without_padding(wanted @ weight.T, padding)
            chains = None if present is None else present[start // steps : (start + size) // steps]
            # The factor goes on the narrow side of each product.
            losses[rows], factor = _block_losses(logits, wanted, scales[rows], chains, group, differentiates)
            del wanted
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows]).mul_(factor)
            if d_weight is not None:
                factor = factor if main_grad is None or backward_scale is None else factor * backward_scale
                scaled = torch.mul(hidden[rows], factor, out=torch.empty_like(hidden[rows]))
                _add_product(d_weight, logits.T, scaled, is_first=start == 0 and main_grad is None)

        ctx.gradients, ctx.dtype = (d_hidden, d_weight if main_grad is None else None), weight.dtype
        ctx.promised = None if main_grad is None else backward_scale
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Taken off ctx, since they are scaled in place: a second backward pass fails instead of scaling them twice.
        gradients = ctx.gradients
        del ctx.gradients
        if ctx.promised is not None:
            is_kept = (d_total - ctx.promised).abs() <= 1e-5 * d_total.abs()
            torch._assert_async(is_kept, "The loss's backward pass has another scale than its forward pass was told.")
        scaled = (None if gradient is None else _scaled(gradient, d_total, ctx.dtype) for gradient in gradients)
        return *scaled, None, None, None, None, None, None, None


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales and casts in one pass, since a weight's gradient is gigabytes."""
    return torch.mul(
        gradient, factor, out=gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    )
