"""Each GPU kernel at the 35B's sizes against its reference in fp32, forward and backward. Small models miss faults
that need long sequences, a whole vocabulary or experts without tokens.

`python -m benchmarks.gpu_kernels` prints each one's largest relative error as JSON.
"""

import json
import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.kernels import flash_linear, reference
from mcore_qwen35.kernels.attention import causal_attention
from mcore_qwen35.kernels.cross_entropy import linear_cross_entropy, linear_total_variation
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.draft_attention import draft_attention
from mcore_qwen35.kernels.experts import grouped_linear

TOLERANCE = 2**-6  # four of bf16's largest rounding errors
_HIDDEN, _VOCABULARY, _LENGTHS = 2048, 248_320, (1, 700, 63, 64, 2, 193)

Function = Callable[..., Tensor]


def _noise(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _error(kernel: Function, plain: Function, inputs: list[Tensor]) -> float:
    # The allocator hands this out next, so that an output which a kernel leaves unwritten is not finite.
    torch.cuda.empty_cache()
    torch.full((2**31,), torch.nan, device="cuda")
    results = []
    for function, given in ((kernel, inputs), (plain, [x.float() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in given]
        output = function(*leaves)
        torch.manual_seed(1)
        results.append(
            [
                output.detach(),
                *torch.autograd.grad(output, leaves, _noise(*output.shape or (1,)).to(output).view_as(output)),
            ]
        )
    return (
        torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in zip(*results, strict=True)]).max().item()
    )


def _comparisons() -> Iterator[tuple[str, Function, Function, list[Tensor]]]:
    tokens = 2500  # more than one of the loss's blocks
    scales, labels = torch.rand(tokens, device="cuda"), torch.randint(_VOCABULARY, (tokens,), device="cuda")
    head, teacher = [_noise(tokens, _HIDDEN), _noise(_VOCABULARY, _HIDDEN) / 50], _noise(tokens, _HIDDEN)
    yield (
        "cross-entropy",
        lambda *x: linear_cross_entropy(*x, labels, scales)[0],
        lambda *x: reference.linear_cross_entropy(*x, labels, scales)[0],
        head,
    )
    yield (
        "KL divergence",
        lambda *x: linear_cross_entropy(*x, teacher, scales)[0],
        lambda *x: reference.linear_kl(*x, teacher.float(), scales)[0],
        head,
    )
    present = torch.rand(tokens // 4, 4, device="cuda") < 0.9
    yield (
        "total variation",
        lambda *x: linear_total_variation(*x, teacher, scales, present)[0],
        lambda *x: reference.linear_total_variation(*x, teacher.float(), scales, present)[0],
        head,
    )

    counts = [0, *random.Random(0).choices([0, 1, 7, 8, 50, 129], k=30), 0]
    for name, rows, columns in (("experts", 1024, _HIDDEN), ("experts' LoRA A", 8, 512), ("experts' LoRA B", 512, 8)):
        yield (
            name,
            lambda x, weights: grouped_linear(x, counts, weights),
            lambda x, weights: reference.grouped_linear(x, counts, weights),
            [_noise(sum(counts), columns), _noise(len(counts), rows, columns)],
        )

    documents, seq = Documents.of(_LENGTHS, "cuda"), sum(_LENGTHS)
    yield (
        "attention over documents",
        lambda *x: causal_attention(*x, documents, 0.0),
        lambda q, k, v: reference.draft_attention(q, [(k, v)], documents),
        [_noise(seq, 1, heads, 256) for heads in (8, 1, 1)],
    )
    yield (
        "attention of a later draft step",
        lambda q, *x: draft_attention(q, [(x[0], x[1]), (x[2], x[3])], documents),
        lambda q, *x: reference.draft_attention(q, [(x[0], x[1]), (x[2], x[3])], documents),
        [_noise(seq, 1, heads, 256) for heads in (8, 1, 1, 1, 1)],
    )
    if not is_installed("fla"):
        return
    decay = -torch.rand(seq, 1, 32, device="cuda") * torch.logspace(-3, 0, 32, device="cuda")
    rule = [*(_noise(seq, 1, heads, 128) for heads in (16, 16, 32)), decay, _noise(seq, 1, 32).sigmoid()]
    for name, inputs in (("delta_rule", rule), ("causal_conv", [_noise(seq, 1, 8192), _noise(8192, 4)])):
        ours, plain = (partial(getattr(module, name), documents=documents) for module in (flash_linear, reference))
        yield name, ours, plain, inputs
    ours, plain = (partial(module.rms_norm, eps=1e-6) for module in (flash_linear, reference))
    yield "rms_norm", ours, plain, [_noise(seq, 1, _HIDDEN), _noise(_HIDDEN).float()]
    yield (
        "gated_rms_norm",
        lambda x, weight, gate: flash_linear.gated_rms_norm(x, weight, 1e-6, gate),
        lambda x, weight, gate: reference.rms_norm(x, weight, 1e-6, gate),
        [_noise(seq, 1, 32, 128), _noise(128).float(), _noise(seq, 1, 32, 128)],
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({name: _error(*comparison) for name, *comparison in _comparisons()}))
