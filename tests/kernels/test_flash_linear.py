"""No kernel of flash-linear-attention runs here. This checks our calls against its signatures and its own reference."""

import inspect

import pytest
import torch

from mcore_qwen35.kernels import flash_linear, reference
from mcore_qwen35.kernels.documents import Documents
from tests.support.compare import relative_error


@pytest.fixture(params=[pytest.param("0.5", marks=pytest.mark.te), pytest.param("0.6", marks=pytest.mark.versions)])
def stand_in(request, monkeypatch):
    if not pytest.importorskip("fla").__version__.startswith(request.param):
        pytest.skip(f"needs flash-linear-attention {request.param}")

    def replace(name, function):
        """Every argument must be a named one of the real function, since it swallows unknown keywords."""
        named = inspect.signature(flash_linear.functions()[name]).parameters

        def call(**arguments):
            assert arguments.keys() <= named.keys()
            return function(**arguments)

        monkeypatch.setitem(flash_linear.functions(), name, call)

    return replace


def test_delta_rule_call_means_what_our_reference_does(stand_in):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    def naive(q, k, v, g, beta, use_qk_l2norm_in_kernel, cu_seqlens):
        assert use_qk_l2norm_in_kernel
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        pieces = zip(*(x.split(cu_seqlens.diff().tolist(), dim=1) for x in (q, k, v, g, beta)), strict=True)
        outputs = [naive_recurrent_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta)[0] for q, k, v, g, beta in pieces]
        return torch.cat(outputs, dim=1), None

    stand_in("chunk_gated_delta_rule", naive)
    torch.manual_seed(0)
    arguments = [
        torch.randn(9, 1, 2, 8),
        torch.randn(9, 1, 2, 8),
        torch.randn(9, 1, 4, 5),
        -torch.rand(9, 1, 4),
        torch.rand(9, 1, 4),
    ]
    documents = Documents.of([3, 5, 1])
    assert (
        relative_error(flash_linear.delta_rule(*arguments, documents), reference.delta_rule(*arguments, documents))
        < 1e-5
    )


def test_convolution_and_norm_are_called_by_their_own_argument_names(stand_in):
    stand_in("causal_conv1d", lambda x, **_: (x, None))
    stand_in("rms_norm_gated", lambda x, g, **_: x * g)
    x = torch.randn(5, 2, 3)
    assert torch.equal(flash_linear.causal_conv(x, torch.ones(3, 4)), x)
    assert torch.equal(flash_linear.gated_rms_norm(x, torch.ones(3), 1e-6, x), x * x)
