"""The fused loss's memory at Qwen3.5's vocabulary, beside the size of the full logits."""

import torch

from benchmarks.peak import peak_growth
from mcore_qwen35.kernels.cross_entropy import linear_cross_entropy

TOKENS, VOCABULARY, HIDDEN = 4096, 248_320, 256


def main() -> None:
    hidden, weight = (
        torch.randn(TOKENS, HIDDEN, requires_grad=True),
        (torch.randn(VOCABULARY, HIDDEN) / 16).requires_grad_(),
    )
    targets, scales = torch.randint(VOCABULARY, (TOKENS,)), torch.ones(TOKENS)
    growth = peak_growth(lambda: linear_cross_entropy(hidden, weight, targets, scales)[0].backward())
    needed, logits = growth - weight.nbytes, TOKENS * VOCABULARY * 4
    print(f"{TOKENS} tokens, vocabulary {VOCABULARY:,}, fp32, forward and backward")
    print(f"weight gradient aside: {needed / 1e6:,.0f} MB, {needed / logits:.1%} of the logits' {logits / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
