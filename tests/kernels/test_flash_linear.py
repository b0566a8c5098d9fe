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
from mcore_qwen35.kernels.gdn_heads import RuleInputs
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

    def rule(q, k, *others):
        inputs = RuleInputs(*(torch.nn.functional.normalize(x, dim=-1) for x in (q, k)), *others)
        if kernel == "delta_rule":
            return flash_linear.delta_rule(inputs, given)
        return flash_linear.delta_rule(flash_linear.forgetting_between_documents(inputs, documents.positions))

    if kernel == "rms_norm":
        inputs = [noise(*tokens, 24), noise(24).float()]
        ours, theirs = (functools.partial(norm, eps=1e-6) for norm in (flash_linear.rms_norm, reference.rms_norm))
    else:
        decay, beta = -noise(*tokens, 2).float().abs() / 8, noise(*tokens, 2).sigmoid()
        inputs = [noise(*tokens, 1, 16), noise(*tokens, 1, 16), noise(*tokens, 2, 24), decay, beta]
        ours, theirs = rule, lambda *x: reference.delta_rule(*x, documents)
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
@pytest.mark.parametrize("kernel", ["delta_rule", "rms_norm"])
def test_kernel_and_its_gradients_equal_our_reference(kernel, packed, dtype, tolerance):
    assert all(error < tolerance for error in on_one_rank(_errors, kernel, packed, dtype))


@pytest.mark.fla
def test_that_comparison_fails_with_wrong_cu_seqlens():
    assert min(on_one_rank(_errors, "delta_rule", True, torch.float32, [0, 4, 69, 70])) > 1e-2


@pytest.mark.fla
def test_a_state_that_forgets_between_documents_needs_no_bounds():
    assert max(on_one_rank(_errors, "forgetting", True, torch.float32)) < 2e-5


def _flash_qla_s_verdict():
    """Returns what flash-linear-attention's own test for handing a call to FlashQLA says of ours."""
    from fla.ops.gated_delta_rule.backends.flash_qla import FlashQLABackend

    verdicts = []

    def rule(**arguments):
        verdicts.append(FlashQLABackend().chunk_gated_delta_rule_verifier(**arguments))
        return arguments["v"], None

    flash_linear.functions()["chunk_gated_delta_rule"] = rule
    q, k, v = (torch.zeros(70, 1, heads, 128, device="cuda", dtype=torch.bfloat16) for heads in (1, 1, 2))
    flash_linear.delta_rule(RuleInputs(q, k, v, v[..., 0].float(), v[..., 0]), Documents.of(LENGTHS, "cuda"))
    return verdicts


@pytest.mark.fla
def test_our_call_is_one_that_goes_to_flash_qla_where_it_is_installed():
    assert on_one_rank(_flash_qla_s_verdict) == [(True, None)]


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
        *(
            f"_{name}_{direction}"
            for name in ("gdn_inputs", "gated_norm", "attention_inputs", "shared_gate")
            for direction in ("forward", "backward")
        ),
        "fwd_kernel_o",
        "bwd_kernel_dhu",
        "_row_totals",
        "_write_gradient",
    ):
        assert any(part in name for name in kernels), (part, list(kernels))
    assert all(target == architecture and size > 0 for target, size in kernels.values())
