"""flash-linear-attention's Triton kernels behind our calls: run in the interpreter, and compiled for real cards."""

import dataclasses
import functools
import json
import os
import subprocess
import sys

import pytest
import torch

from harness.compare import relative_error
from harness.ranks import on_one_rank
from mcore_qwen35.kernels import flash_linear, reference
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

pytestmark = pytest.mark.te
LENGTHS = [3, 66, 1]  # the second is longer than a chunk


def _errors(kernel, packed, dtype, bounds=None):
    """Of the output and each gradient, against our reference in fp32."""
    import fla
    from fla.ops.common import chunk_o

    if fla.__version__.startswith("0.5"):  # On Hopper it has this backward pass only through tilelang.
        chunk_o.IS_NVIDIA_HOPPER = False
    torch.manual_seed(0)
    tokens = (sum(LENGTHS), 1) if packed else (9, 2)
    documents = Documents.of(LENGTHS, "cuda") if packed else None
    given = dataclasses.replace(documents, bounds=documents.bounds.new_tensor(bounds)) if bounds else documents

    def noise(*shape):
        return torch.randn(*shape, device="cuda").to(dtype)

    if kernel == "delta_rule":
        decay, beta = -noise(*tokens, 2).float().abs() / 8, noise(*tokens, 2).sigmoid()
        inputs = [noise(*tokens, 1, 16), noise(*tokens, 1, 16), noise(*tokens, 2, 24), decay, beta]
        ours, theirs = lambda *x: flash_linear.delta_rule(*x, given), lambda *x: reference.delta_rule(*x, documents)
    elif kernel == "causal_conv":
        inputs = [noise(*tokens, 40)[..., :20], noise(20, 4)]  # a slice, as the input projection gives it
        ours, theirs = lambda *x: flash_linear.causal_conv(*x, given), lambda *x: reference.causal_conv(*x, documents)
    elif kernel == "rms_norm":
        inputs = [noise(*tokens, 24), noise(24).float()]
        ours, theirs = (functools.partial(norm, eps=1e-6) for norm in (flash_linear.rms_norm, reference.rms_norm))
    else:
        inputs = [noise(*tokens, 2, 24), noise(24).float(), noise(*tokens, 2, 48)[..., :24]]
        ours, theirs = (
            lambda x, weight, gate, norm=norm: norm(x, weight, 1e-6, gate)
            for norm in (flash_linear.gated_rms_norm, reference.rms_norm)
        )
    results = []
    COUNTS.clear()
    for function, leaves in ((ours, inputs), (theirs, [x.float() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in leaves]
        output = function(*leaves)
        torch.manual_seed(1)
        results.append([output.detach(), *torch.autograd.grad(output, leaves, noise(*output.shape).to(output))])
        assert function is theirs or fla.__version__.startswith("0.5") or not COUNTS.host_waits
    return list(map(relative_error, *results))


@pytest.mark.parametrize(
    ("packed", "dtype", "tolerance"),
    [
        pytest.param(True, torch.float32, 1e-5, marks=pytest.mark.fla),
        pytest.param(False, torch.bfloat16, 2**-5, marks=pytest.mark.fla),
        (True, torch.bfloat16, 2**-5),  # with the release that mcore-bridge takes
    ],
    ids=str,
)
@pytest.mark.parametrize("kernel", ["delta_rule", "causal_conv", "rms_norm", "gated_rms_norm"])
def test_kernel_and_its_gradients_equal_our_reference(kernel, packed, dtype, tolerance):
    assert all(error < tolerance for error in on_one_rank(_errors, kernel, packed, dtype))


@pytest.mark.fla
@pytest.mark.parametrize("kernel", ["delta_rule", "causal_conv"])
def test_that_comparison_fails_with_wrong_cu_seqlens(kernel):
    assert min(on_one_rank(_errors, kernel, True, torch.float32, [0, 4, 69, 70])) > 1e-2


@pytest.mark.fla
@pytest.mark.parametrize(("card", "architecture"), [("H100", "sm_90a"), ("B200", "sm_100a")])
def test_kernels_compile_at_the_releases_head_sizes(card, architecture, tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, "-m", "harness.compiled_kernels", card], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout.splitlines()[-1])
    for part in (
        "causal_conv1d_fwd",
        "causal_conv1d_bwd",
        "gated_fwd",
        "gated_bwd",
        "fwd_kernel_o",
        "bwd_kernel_dhu",
        "_row_totals",
        "_write_gradient",
    ):
        assert any(part in name for name in kernels), (part, list(kernels))
    assert all(target == architecture and size > 0 for target, size in kernels.values())
