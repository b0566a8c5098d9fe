"""The Triton kernels between a decoder layer's GEMMs, in the interpreter, against their references in fp64."""

import pytest
import torch

from harness.compare import relative_error
from harness.ranks import on_one_rank
from mcore_qwen35.kernels import fused, reference
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.gdn_heads import GdnHeads
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in

pytestmark = pytest.mark.te
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 2**-8}


def _compare(name, arguments, constant=()):
    """Returns the largest error of an output or a gradient, and the number of Triton launches."""

    def results(function, convert):
        given = [convert(x) if torch.is_tensor(x) else x for x in arguments]
        leaves = [
            x.requires_grad_()
            for index, x in enumerate(given)
            if torch.is_tensor(x) and x.is_floating_point() and index not in constant
        ]
        outputs = function(*given)
        outputs = tensors_in([(*outputs[0], outputs[1]) if name == "gdn_inputs" else outputs])
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
        return [y.detach().cpu() for y in (*outputs, *torch.autograd.grad(outputs, leaves, upstream))]

    found = results(getattr(fused, name), lambda x: x.cuda())
    plain = getattr(reference, "rms_norm" if name == "gated_rms_norm" else name)
    exact = results(plain, lambda x: x.double() if x.is_floating_point() else x)
    assert [y.shape for y in found] == [y.shape for y in exact]
    launches = sum(count for kernel, count in COUNTS.kernels.items() if kernel.endswith(("_forward", "_backward")))
    return max(map(relative_error, found, exact)), launches


def assert_equals_reference(name, dtype, *arguments, constant=()):
    error, launches = on_one_rank(_compare, name, arguments, constant)
    assert error < TOLERANCES[dtype] and launches == 2


@pytest.mark.parametrize(
    ("lengths", "skipped", "lead", "batch", "taps", "dtype"),
    [
        (None, 0, 0, 2, 4, torch.float32),
        ([3, 1, 2, 26, 84, 1, 8], 0, 0, 1, 4, torch.float32),
        ([3, 1, 30], 0, 0, 1, 4, torch.bfloat16),
        ([40], 7, 3, 2, 4, torch.float32),
        ([5, 9], 6, 2, 1, 3, torch.float32),
    ],
    ids=["unpacked", "two programs of documents", "bf16", "after earlier tokens", "a document begins in the lead"],
)
def test_gdn_inputs(lengths, skipped, lead, batch, taps, dtype):
    torch.manual_seed(0)
    heads = GdnHeads(key_heads=1, key_dim=12, value_heads=3, value_dim=20)
    positions = Documents.of(lengths).positions[skipped:].clone() if lengths else None
    projected = torch.randn(lead + len(positions) if lengths else 35, batch, sum(heads.sections)).to(dtype)
    weight = torch.randn(sum(heads.sections[:3]), 1, taps).to(dtype)
    dt_bias = torch.tensor([-5.0, 0.0, 30.0], dtype=dtype)
    assert_equals_reference("gdn_inputs", dtype, projected, weight, torch.randn(3), dt_bias, heads, positions)


def test_the_reference_of_gdn_inputs_convolves_as_torch_does():
    torch.manual_seed(0)
    heads, documents = GdnHeads(1, 4, 2, 3), Documents.of([2, 7, 1])
    projected, weight = torch.randn(10, 1, sum(heads.sections)), torch.randn(14, 1, 4)
    inputs, _ = reference.gdn_inputs(projected, weight, torch.zeros(2), torch.zeros(2), heads, documents.positions)
    convolved = reference.causal_conv(projected[..., :14], weight[:, 0], documents)
    torch.testing.assert_close(inputs.v.flatten(2), convolved[..., 8:])


@pytest.mark.parametrize(("seq", "dtype"), [(91, torch.float32), (1, torch.bfloat16)], ids=str)
def test_gated_norm(seq, dtype):
    torch.manual_seed(0)
    batch_first = torch.randn(2, seq, 3, 24).to(dtype).transpose(0, 1)
    gate = torch.randn(seq, 2, 3, 24).to(dtype)
    assert_equals_reference("gated_rms_norm", dtype, batch_first, torch.randn(24), 1e-2, gate)


@pytest.mark.parametrize(
    ("seq", "kv_heads", "per_kv_head", "angle_rows", "amplitude", "dtype"),
    [(131, 2, 3, 1, 1.0, torch.float32), (5, 1, 1, 2, 1.2, torch.float32), (7, 1, 2, 1, 1.0, torch.bfloat16)],
    ids=["two programs", "each row's own positions, and YaRN", "bf16"],
)
def test_attention_inputs(seq, kv_heads, per_kv_head, angle_rows, amplitude, dtype):
    torch.manual_seed(0)
    projected = torch.randn(seq, 2, kv_heads, 2 * per_kv_head + 2, 24).to(dtype)
    weights = torch.randn(2, 24).to(dtype).unbind()
    angles = (1000 * torch.rand(seq, angle_rows, 1, 3)).repeat(1, 1, 1, 2)
    assert_equals_reference("attention_inputs", dtype, projected, *weights, 1e-2, angles, amplitude, constant=(4,))


@pytest.mark.parametrize(("seq", "dtype"), [(17, torch.float32), (2, torch.bfloat16)], ids=str)
def test_shared_gate(seq, dtype):
    torch.manual_seed(0)
    output, hidden = torch.randn(2, seq, 2, 600).to(dtype).unbind()
    assert_equals_reference("shared_gate", dtype, output, hidden, (torch.randn(1, 600) / 20).to(dtype))
