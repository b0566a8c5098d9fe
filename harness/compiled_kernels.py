"""Compiles the kernels of the 397B's layers and loss at TP2 for a card, and prints each one's target and size.

It needs a process of its own, since a process that interprets Triton's kernels can't compile them.
"""

import json
import re
import sys

import torch

from mcore_qwen35.kernels import flash_linear, fused
from mcore_qwen35.kernels.cross_entropy import linear_cross_entropy, linear_total_variation
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.gdn_heads import GdnHeads
from mcore_qwen35.kernels.log_probs import log_probs_and_entropy
from mcore_qwen35.model.architecture.presets import RELEASES
from mcore_qwen35.planner.virtual_gpu import cuda_runtime, python_view, triton_kernels


def main(card):
    kernels, model = {}, RELEASES["Qwen3.5-397B-A17B"]

    def record(kernel):
        kernels[kernel.name] = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1], len(kernel.asm["cubin"])

    triton_kernels.compile_kernels(card, record)
    cuda_runtime.replace_cuda_runtime(card)
    python_view.show_the_device_to_python()

    def leaf(*shape, dtype=torch.bfloat16):
        return torch.zeros(*shape, dtype=dtype, device="cuda", requires_grad=True)

    documents, tokens = Documents.of([100, 156], "cuda"), (256, 1)
    keys, values = (
        (model[f"linear_num_{kind}_heads"] // 2, model[f"linear_{kind}_head_dim"]) for kind in ("key", "value")
    )
    heads, head_dim, hidden = GdnHeads(*keys, *values), model["head_dim"], model["hidden_size"]
    taps = leaf(sum(heads.sections[:3]), 1, model["linear_conv_kernel_dim"])
    gdn = leaf(*tokens, sum(heads.sections)), taps, leaf(values[0], dtype=torch.float32), leaf(values[0]), heads
    inputs, gate = fused.gdn_inputs(*gdn, documents.positions)
    mixed, v = flash_linear.delta_rule(inputs, documents), leaf(*tokens, *values)
    projected = leaf(*tokens, 1, model["num_attention_heads"] + 2, head_dim)
    angles = torch.zeros(*tokens, 1, head_dim // 4, device="cuda")
    for output in (
        fused.gdn_inputs(*gdn, None)[0].v,
        fused.gated_rms_norm(mixed, leaf(values[1], dtype=torch.float32), 1e-6, gate.unflatten(-1, values)),
        fused.attention_inputs(projected, leaf(head_dim), leaf(head_dim), 1e-6, angles, 1.0)[0],
        fused.shared_gate(leaf(*tokens, hidden), leaf(*tokens, hidden), leaf(1, hidden)),
        flash_linear.rms_norm(v, leaf(values[1], dtype=torch.float32), 1e-6),
        *(
            linear_cross_entropy(leaf(8, 16), leaf(model["vocab_size"] // 2, 16), targets, leaf(8).detach().float())[0]
            for targets in (torch.zeros(8, dtype=torch.int64, device="cuda"), leaf(8, 16).detach())
        ),
        log_probs_and_entropy(
            leaf(8, 16),
            leaf(model["vocab_size"] // 2, 16),
            torch.zeros(8, dtype=torch.int64, device="cuda"),
            torch.ones(8, device="cuda"),
        ),
        linear_total_variation(
            *(leaf(rows, 16) for rows in (8, model["vocab_size"] // 2, 8)),
            leaf(8).detach().float(),
            torch.ones(4, 2, dtype=torch.bool, device="cuda"),
        )[0],
    ):
        output.sum().backward()
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(getattr(cuda_runtime, sys.argv[1]))
