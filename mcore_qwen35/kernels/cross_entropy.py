"""The output projection and its loss in one, a few tokens at a time, so that the logits are never all held.

The loss is a weighted sum, so each block's gradients are known as soon as its logits are. They are taken then:
three GEMMs in all, where recomputing the logits in the backward pass would make four.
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
_PADDING_LOGIT = -1e9  # Its probability is exactly 0. With -inf, probability * logit would be NaN.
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

    Args:
        hidden: [tokens, hidden], of supervised tokens only. With a `group`, its gradient is this rank's part of a sum.
        weight: [vocabulary, hidden], or this rank's equal shard of those rows in `group`.
        targets: [tokens] labels, or a teacher's [tokens, hidden] states. With a teacher, a loss is the KL divergence
            from the teacher's distribution, which gets no gradient.
        scales: [tokens], the weight of each loss in the sum.
        group: The TP group.
        backward_scale: A promise that there will be one backward pass, with this gradient for the sum. A weight that
            has a `main_grad` then gets its gradient there, during the forward pass.
        padding: How many of the last rows of `weight` stand for no token.
    """
    training = torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(
        hidden, weight, targets.detach(), scales, _none_if_alone(group), training, backward_scale, padding, None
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
    """Like `linear_cross_entropy` with a teacher, but a loss is the chance that this draft or an earlier is rejected.

    With one step, that is the total variation distance. The arguments not listed are `linear_cross_entropy`'s.

    Args:
        teacher: The teacher's [tokens, hidden] states.
        present: [chains, steps], whether each draft step counts. The tokens are its entries, one chain after another.
    """
    training = torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(
        hidden, weight, teacher.detach(), scales, _none_if_alone(group), training, backward_scale, padding, present
    )


def _none_if_alone(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """A group of one rank needs no collectives."""
    return group if group is not None and group.size() > 1 else None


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
        ctx.group = group
        ctx.padding = padding
        ctx.save_for_backward(hidden, weight, labels)
        scales = hidden.new_ones(len(hidden))
        _, losses = linear_cross_entropy(hidden, weight, labels, scales, group, padding=padding)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        hidden = as_leaf(hidden)
        weight = as_leaf(weight)
        with torch.enable_grad():
            total, _ = linear_cross_entropy(
                hidden, weight, labels, scales=d_losses, group=ctx.group, backward_scale=1.0, padding=ctx.padding
            )
        total.backward()
        return hidden.grad, weight.grad, None, None, None


@torch.no_grad()
def linear_argmax(hidden: Tensor, weight: Tensor, group: dist.ProcessGroup | None = None, padding: int = 0) -> Tensor:
    """Returns each row's likeliest token; of equals, the first. The arguments are `linear_cross_entropy`'s."""
    maxima = [without_padding(block @ weight.T, padding).max(-1) for block in hidden.split(block_tokens(weight))]
    peaks = torch.cat([block_peaks for block_peaks, _ in maxima])
    tokens = torch.cat([block_columns for _, block_columns in maxima])
    if group is None or group.size() == 1:
        return tokens
    global_peaks = upcast(peaks).clone()
    dist.all_reduce(global_peaks, dist.ReduceOp.MAX, group)
    # A rank that doesn't hold the peak offers a token beyond the vocabulary.
    first_token = group.rank() * len(weight)
    vocabulary = group.size() * len(weight)
    tokens = (tokens + first_token).where(peaks == global_peaks, vocabulary)
    dist.all_reduce(tokens, dist.ReduceOp.MIN, group)
    return tokens


@torch.no_grad()
def linear_distances(
    hidden: Tensor, weight: Tensor, teacher: Tensor, group: dist.ProcessGroup | None = None, padding: int = 0
) -> Tensor:
    """Returns each row's total variation distance from the teacher. The arguments are `linear_total_variation`'s."""
    ones = hidden.new_ones(len(hidden), dtype=torch.float32)
    size = block_tokens(weight) // 2  # so that the student's and the teacher's logits take one block's memory
    distances = []
    for student_block, teacher_block, scales in zip(
        hidden.split(size), teacher.split(size), ones.split(size), strict=True
    ):
        present = scales.bool()[:, None]  # chains of one step
        _, block = linear_total_variation(student_block, weight, teacher_block, scales, present, group, padding=padding)
        distances.append(block)
    return torch.cat(distances)


def block_tokens(weight: Tensor) -> int:
    """Returns the number of tokens whose logits are computed at a time with this output projection."""
    tokens = _BLOCK_LOGITS.get(weight.device.type, 0) // len(weight)
    return max(1, tokens // _MIN_BLOCK_TOKENS) * _MIN_BLOCK_TOKENS


def _subtract_peak(logits: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Subtracts each row's largest logit, in place."""
    peak = logits.amax(-1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    return logits.sub_(peak)


class _Labels:
    """A target distribution p with all of each row's mass on one token, over this rank's shard of the vocabulary."""

    def __init__(self, labels: Tensor, columns: int, group: dist.ProcessGroup | None) -> None:
        first_token = group.rank() * columns if group else 0
        local_labels = (labels - first_token)[:, None]
        self.in_shard = (local_labels >= 0) & (local_labels < columns)
        self.index = local_labels.clamp(0, columns - 1)

    def mean_log_ratio(self, logits: Tensor) -> Tensor:
        """Returns each row's sum of p * (logits - log p)."""
        return logits.gather(1, self.index) * self.in_shard

    def subtract_from(self, values: Tensor, times: Tensor) -> Tensor:
        """Subtracts `times * p`, in place."""
        return values.scatter_add_(1, self.index, -times * self.in_shard)


class _Teacher:
    """A target distribution p that is the softmax of a teacher's logits. It has the methods of `_Labels`."""

    def __init__(self, logits: Tensor, group: dist.ProcessGroup | None) -> None:
        self.log_probabilities = _subtract_peak(upcast(logits), group)
        self.probabilities = self.log_probabilities.exp()
        total = self.probabilities.sum(-1, keepdim=True)
        if group:
            dist.all_reduce(total, group=group)
        self.probabilities.div_(total)
        self.log_probabilities.sub_(total.log())

    def mean_log_ratio(self, logits: Tensor) -> Tensor:
        """It overwrites `log_probabilities`, so call it once."""
        terms = self.log_probabilities.sub_(logits).mul_(self.probabilities)
        return -terms.sum(-1, keepdim=True)

    def subtract_from(self, values: Tensor, times: Tensor) -> Tensor:
        return values.addcmul_(self.probabilities, times, value=-1)


def _eager_losses(
    logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None, needs_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and its softmax denominator.

    With `needs_gradient`, each row of `logits` becomes its loss's gradient times that denominator.
    """
    shifted = _subtract_peak(upcast(logits), group)
    target = _Teacher(targets, group) if targets.is_floating_point() else _Labels(targets, shifted.shape[1], group)
    log_ratio = target.mean_log_ratio(shifted)
    exponentials = shifted.exp_()
    sums = torch.stack([exponentials.sum(-1, keepdim=True), log_ratio])
    if group:
        dist.all_reduce(sums, group=group)
    denominator, log_ratio = sums
    if needs_gradient:
        logits.copy_(target.subtract_from(exponentials, denominator))
    losses = denominator.log() - log_ratio
    return losses[:, 0], denominator


def _block_losses(
    logits: Tensor,
    targets: Tensor,
    scales: Tensor,
    present: Tensor | None,
    group: dist.ProcessGroup | None,
    needs_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and a [rows, 1] factor. `targets` holds labels, or a teacher's logits.

    With `needs_gradient`, `logits` is overwritten so that `factor * logits` is the gradient of `sum(scales * losses)`.
    """
    uses_triton = logits.is_cuda and _HAS_TRITON
    if uses_triton:
        from mcore_qwen35.kernels.triton_loss import distances_and_gradient, losses_and_gradient
    else:
        distances_and_gradient = total_variation.distances_and_gradient
    if present is not None:
        distances = distances_and_gradient(logits, targets, group, needs_gradient)
        losses, factor = total_variation.chain_losses(distances.view_as(present), scales.view_as(present), present)
        return losses.flatten(), factor.view(-1, 1)
    if uses_triton:
        losses = losses_and_gradient(logits, targets, group, needs_gradient)
        return losses, scales[:, None]
    losses, denominator = _eager_losses(logits, targets, group, needs_gradient)
    return losses, scales[:, None] / denominator


def accumulate_gemm(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    """Adds `left @ right` to `total`, which may be fp32 where they are not. With `overwrite` it need not be zeroed."""
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


class _LinearCrossEntropy(torch.autograd.Function):
    """The forward pass computes the gradients too. The backward pass only scales them."""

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
        tokens = len(hidden)
        accumulation_dtype = torch.promote_types(hidden.dtype, torch.float32)
        d_hidden = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        main_grad = main_grad_of(weight) if training and backward_scale is not None else None
        d_weight = None  # the gradient that autograd gets, if there is no `main_grad` to add to
        if training and ctx.needs_input_grad[1] and main_grad is None:
            allocate = torch.empty_like if tokens else torch.zeros_like  # The first block overwrites it.
            d_weight = allocate(weight, dtype=accumulation_dtype)
        needs_gradient = d_hidden is not None or d_weight is not None or main_grad is not None
        losses = hidden.new_empty(tokens, dtype=accumulation_dtype)

        # A step's gradient depends on its whole chain, so a block holds whole chains.
        steps = 1 if present is None else present.shape[1]
        block_size = block_tokens(weight) // steps * steps
        logits_buffer = hidden.new_empty(min(block_size, tokens), len(weight))

        for start in range(0, tokens, block_size):
            stop = min(start + block_size, tokens)
            rows = slice(start, stop)
            logits = torch.mm(hidden[rows], weight.T, out=logits_buffer[: stop - start])
            logits = without_padding(logits, padding)
            block_targets = targets[rows]
            if block_targets.is_floating_point():
                block_targets = without_padding(block_targets @ weight.T, padding)
            chains = None if present is None else present[start // steps : stop // steps]
            losses[rows], factor = _block_losses(logits, block_targets, scales[rows], chains, group, needs_gradient)
            del block_targets

            # `logits` now holds their gradient without the factor, which goes on the smaller side of each GEMM.
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows]).mul_(factor)
            if main_grad is not None:
                assert backward_scale is not None
                scaled_hidden = _scale_rows(hidden[rows], factor * backward_scale)
                accumulate_gemm(main_grad, logits.T, scaled_hidden, overwrite=False)
            elif d_weight is not None:
                scaled_hidden = _scale_rows(hidden[rows], factor)
                accumulate_gemm(d_weight, logits.T, scaled_hidden, overwrite=start == 0)

        ctx.gradients = (d_hidden, d_weight)
        ctx.dtype = weight.dtype
        ctx.promised_scale = None if main_grad is None else backward_scale
        ctx.mark_non_differentiable(losses)
        return (losses * scales).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Taken off ctx, since they are scaled in place: a second backward pass fails instead of scaling them twice.
        d_hidden, d_weight = ctx.gradients
        del ctx.gradients
        if ctx.promised_scale is not None:
            matches = (d_total - ctx.promised_scale).abs() <= 1e-5 * d_total.abs()
            torch._assert_async(matches, "The loss's backward pass has another scale than its forward pass was told.")
        if d_hidden is not None:
            d_hidden = _scale_and_cast(d_hidden, d_total, ctx.dtype)
        if d_weight is not None:
            d_weight = _scale_and_cast(d_weight, d_total, ctx.dtype)
        return d_hidden, d_weight, None, None, None, None, None, None, None


def _scale_rows(hidden: Tensor, factor: Tensor) -> Tensor:
    """Multiplies by an fp32 factor, and keeps the dtype of `hidden`."""
    return torch.mul(hidden, factor, out=torch.empty_like(hidden))


def _scale_and_cast(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes one pass, in place where it can, since a weight's gradient is gigabytes."""
    out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, factor, out=out)
