"""The optimizer's kernels. Each takes lists of tensors, and reads a whole list in the dtype of its first."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import require, require_contiguous

_PIECE_ELEMENTS = 2**25


def _rows(tensor_lists: list[list[Tensor]]) -> list[list[Tensor]]:
    """Returns the tensors that belong together, flattened."""
    for tensors in tensor_lists:
        require(len({tensor.dtype for tensor in tensors}) == 1, "A multi-tensor list is empty or mixes dtypes")
        require_contiguous(*tensors)
    return [[tensor.detach().view(-1) for tensor in row] for row in zip(*tensor_lists, strict=True)]


def _in_pieces(rows: list[list[Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    """The kernel needs no memory of its own. Taken whole, an embedding's temporaries here would be many gigabytes."""
    for row in rows:
        yield from zip(*(tensor.split(_PIECE_ELEMENTS) for tensor in row), strict=True)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    squares = torch.stack([tensor.float().square().sum() for (tensor,) in _rows(tensor_lists)])
    noop_flag.masked_fill_(~squares.isfinite().all(), 1)
    total_norm = squares.sum().sqrt().view(1)
    each_norm = squares.sqrt() if per_tensor else torch.empty(0)
    return total_norm, each_norm


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: list[list[Tensor]], scale: float | Tensor
) -> None:
    for source, target in _rows(tensor_lists):
        noop_flag.masked_fill_(~source.isfinite().all(), 1)
        target.copy_(source.float() * scale)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """The lists are gradients, weights, both moments and, optionally, fp32 master weights. Mode 1 is AdamW."""
    require(len(tensor_lists) in (4, 5), "Adam takes four or five lists")
    is_adamw = bool(mode)
    mean_correction = 1 - beta1**step if bias_correction else 1.0
    variance_correction = 1 - beta2**step if bias_correction else 1.0
    for gradient, weight, mean, variance, *master in _in_pieces(_rows(tensor_lists)):
        require(mean.dtype == variance.dtype != torch.float16, "Adam's moments must both be fp32 or both bf16")
        require(all(held.dtype == torch.float32 for held in master), "Adam's master weights must be fp32")
        exact = master[0] if master else weight.float()
        grad = gradient.float()
        if not is_adamw:
            grad = grad + weight_decay * exact
        new_mean = beta1 * mean.float() + (1 - beta1) * grad
        new_variance = beta2 * variance.float() + (1 - beta2) * grad * grad
        update = new_mean / mean_correction / ((new_variance / variance_correction).sqrt() + epsilon)
        if is_adamw:
            update = update + weight_decay * exact
        exact = exact - lr * update
        mean.copy_(new_mean)
        variance.copy_(new_variance)
        weight.copy_(exact)
        if master:
            master[0].copy_(exact)


def multi_tensor_adam_param_remainder(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """The fifth list holds the low 16 bits of each master weight, and the bf16 weight its rounded high bits."""
    for gradient, weight, mean, variance, remainder in _rows(tensor_lists):
        require((weight.dtype, remainder.dtype) == (torch.bfloat16, torch.int16), "Remainders go with bf16 weights")
        high = weight.view(torch.int16)
        # The bf16 weight was rounded up wherever the remainder's top bit is set.
        halves = torch.stack([remainder, high - (remainder < 0).short()], dim=-1)
        lists = [[gradient], [halves.view(torch.float32)], [mean], [variance]]
        multi_tensor_adam(
            chunk_size, noop_flag, lists, lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay
        )
        remainder.copy_(halves[:, 0])
        high.copy_(halves[:, 1] + (remainder < 0).short())
