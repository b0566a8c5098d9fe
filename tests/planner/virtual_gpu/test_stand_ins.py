"""The stand-ins against what Transformer Engine itself says: its signatures, its unfused Python, its Triton kernels."""

import pytest
import torch
import torch.nn.functional as F

from harness.compare import relative_error
from harness.ranks import RankError, on_one_rank

pytestmark = pytest.mark.te


def _signatures():
    from mcore_qwen35.planner.virtual_gpu.stand_ins.entry_points import ORIGINALS, STAND_INS, parameters_of

    return {name: (parameters_of(ours), parameters_of(ORIGINALS[name])) for name, ours in STAND_INS.items()}


def test_each_takes_the_arguments_of_the_real_binding():
    signatures = on_one_rank(_signatures)
    assert {"generic_gemm", "fused_attn_bwd", "multi_tensor_adam", "permute_with_mask_map"} <= signatures.keys()
    for name, (ours, theirs) in signatures.items():
        assert len(ours) == len(theirs), name
        assert [
            mine for mine, real in zip(ours, theirs, strict=True) if real not in (mine, f"arg{ours.index(mine)}")
        ] == []


def _call_a_binding_of_another_release():
    from mcore_qwen35.planner.virtual_gpu.stand_ins import entry_points

    entry_points.ORIGINALS["swiglu"] = lambda input, quantizer, limit: None
    entry_points._replacement("swiglu")(torch.ones(2, 2, device="cuda"), None, 7.0)


def test_a_binding_whose_arguments_have_changed_is_refused_by_name():
    with pytest.raises(RankError, match="NoStandInError: .*swiglu.*takes other arguments"):
        on_one_rank(_call_a_binding_of_another_release)


def _evaluate(expression):
    import transformer_engine.pytorch as te

    eval(expression, {"te": te, "torch": torch, "x": torch.ones(16, 16, device="cuda")})


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("te.LayerNorm(16)(x)", "NoStandInError: .*layernorm_fwd"),
        ("te.Linear(16, 16, bias=True)(x)", "NoStandInError: .*argument `bias`"),
        ("te.cpp_extensions.general_gemm(x, x.cpu())", "generic_gemm was given a tensor on the host"),
        ("te.cpp_extensions.general_gemm(x, x.T)", "ignores strides"),
        ("te.optimizers.multi_tensor_l2norm(64, x.int(), [[x, x.bfloat16()]], False)", "mixes dtypes"),
    ],
)
def test_what_has_no_stand_in_or_would_misread_memory_is_an_error(expression, words):
    with pytest.raises(RankError, match=words):
        on_one_rank(_evaluate, expression)


def _count_a_product():
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

    weight, x = torch.ones(4, 8, device="cuda"), torch.ones(2, 8, device="cuda")
    COUNTS.clear()
    general_gemm(weight, x)
    return COUNTS.kernels, COUNTS.bytes_moved.total()


def test_a_stand_in_is_one_launch_that_moves_its_operands_and_not_its_workspace():
    assert on_one_rank(_count_a_product) == ({"generic_gemm": 1}, 4 * (4 * 8 + 2 * 8 + 2 * 4))


def worst_error(ours, theirs, *inputs):
    """Of the outputs and of the gradients."""
    results = []
    for function in (ours, theirs):
        leaves = [x.detach().cuda().requires_grad_() for x in inputs]
        output = function(*leaves)
        torch.manual_seed(1)
        gradients = torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output))
        results.append([x.detach().float().cpu() for x in (output, *gradients)])
    return max(map(relative_error, *results))


def rope(layout):
    from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

    angles = torch.randn(7, 1, 1, 8, device="cuda")
    bounds = torch.tensor([0, 3, 10], dtype=torch.int32, device="cuda") if layout == "thd" else None
    shape = {"sbhd": (5, 2, 3, 12), "bshd": (2, 5, 3, 12), "thd": (10, 3, 12)}[layout]
    fused, unfused = (
        lambda x, fused=fused: apply_rotary_pos_emb(x, angles, layout, fused=fused, cu_seqlens=bounds)
        for fused in (True, False)
    )
    return worst_error(fused, unfused, torch.randn(shape))


def attention(layout, kernel):
    import os

    import transformer_engine.pytorch as te

    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

    os.environ["NVTE_FUSED_ATTN"] = str(int(kernel == "fused_attn_fwd"))
    packed = layout == "thd"
    module = te.DotProductAttention(4, 16, 2, qkv_format=layout, attn_mask_type="padding_" * packed + "causal")
    bounds = torch.tensor([0, 9, 33], dtype=torch.int32, device="cuda") if packed else None

    def ours(q, k, v):
        return module(*(x.bfloat16() for x in (q, k, v)), cu_seqlens_q=bounds, cu_seqlens_kv=bounds)

    def plain(q, k, v):
        q, k, v = (x[:, None] if packed else x for x in (q, k, v))
        at = torch.arange(len(q), device="cuda")
        seen = (at[:, None] >= at) & (((at[:, None] < 9) == (at < 9)) | (not packed))
        scores = torch.einsum("sbhd,tbhd->bhst", q, k.repeat_interleave(2, 2)).masked_fill(~seen, -torch.inf) / 4
        output = torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1), v.repeat_interleave(2, 2)).flatten(2)
        return output[:, 0] if packed else output

    tokens = (33,) if packed else (32, 2)
    error = worst_error(ours, plain, *(torch.randn(*tokens, heads, 16) for heads in (4, 2, 2)))
    assert COUNTS.kernels[kernel]
    return error


def swiglu():
    import transformer_engine.pytorch as te

    return worst_error(te.ops.SwiGLU(), lambda x: F.silu(x[:, :8]) * x[:, 8:], torch.randn(5, 16))


def permutation():
    """The real kernels run in Triton's interpreter."""
    from mcore_qwen35.planner.virtual_gpu.stand_ins.entry_points import ORIGINALS, STAND_INS

    routed = torch.rand(6, 4) < 0.5
    x, probs, count = torch.randn(6, 5), torch.rand(6, 4) * (torch.rand(6, 4) < 0.8), int(routed.sum())
    results = []
    for kernels, place in ((ORIGINALS, "cuda"), (STAND_INS, "cpu")):
        sizes, order = torch.tensor([1, 0, count - 3, 2], device=place), torch.tensor([2, 0, 3, 1], device=place)
        routes = kernels["make_row_id_map"](routed.to(place), 6, 4)
        rows, _, weights = kernels["permute_with_mask_map"](
            x.to(place), routes, probs.to(place), None, None, 6, 4, count, 5, None
        )
        places = kernels["make_chunk_sort_map"](sizes, order, count, 4)
        outputs = [rows, weights, *kernels["unpermute_with_mask_map"](rows, routes, None, weights, None, 6, 4, 5)]
        for is_forward in (True, False):
            outputs += kernels["sort_chunks_by_map"](rows, places, weights, count, 5, is_forward)
        results.append([output.cpu() for output in outputs])
    return max(map(relative_error, *results))


def adam(**options):
    from transformer_engine.pytorch.optimizers import FusedAdam

    start = torch.randn(50).bfloat16()
    ours = torch.nn.Parameter(start.cuda() if options else start.float().cuda())
    theirs = torch.nn.Parameter(start.float())
    fused, plain = (
        FusedAdam([ours], 0.01, weight_decay=0.1, **options),
        torch.optim.AdamW([theirs], 0.01, weight_decay=0.1),
    )
    for _ in range(3):
        theirs.grad = torch.randn(50).bfloat16().float()
        ours.grad = theirs.grad.to(ours)
        fused.step(), plain.step()
    return relative_error(ours.detach().cpu(), theirs.detach().to(ours.dtype))


def delayed_scales(algorithm):
    import transformer_engine_torch as tex
    from transformer_engine.common.recipe import DelayedScaling
    from transformer_engine.pytorch.quantization import _amax_and_scale_update

    history, scale = torch.rand(4, 3, device="cuda"), torch.ones(3, device="cuda")
    expected = history.clone(), scale.clone()
    _amax_and_scale_update(*expected, 448.0, DelayedScaling(margin=1, amax_compute_algo=algorithm))
    tex.fused_amax_and_scale_update_after_reduction(
        history[0].clone(), [history], [scale], algorithm, tex.DType.kFloat8E4M3, 1
    )
    return max(map(relative_error, (history, scale), expected))


def fp8_products(recipe, grouped):
    """On values that 8 bits hold exactly, whatever the scale, so only bf16's last rounding is left."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    def exact(*shape):
        return (torch.randn(shape).sign() * 2.0 ** torch.randint(-2, 1, shape)).bfloat16().cuda()

    options, rows = {"bias": False, "params_dtype": torch.bfloat16}, [16, 32] if grouped else [48]
    module = te.GroupedLinear(2, 32, 16, **options) if grouped else te.Linear(32, 16, **options)
    weights, x, grad = list(module.parameters()), exact(48, 32).requires_grad_(), exact(48, 16)
    for weight in weights:
        weight.data.copy_(exact(16, 32))
    with te.autocast(recipe=getattr(recipes, recipe)()):
        ours = module(x, rows) if grouped else module(x)
    plain = torch.cat([piece @ weight.T for piece, weight in zip(x.split(rows), weights, strict=True)])
    results = [(output.detach(), *torch.autograd.grad(output, (x, *weights), grad)) for output in (ours, plain)]
    return max(map(relative_error, *results))


def _seeded(function, options):
    torch.manual_seed(0)
    return function(**options)


@pytest.mark.parametrize(
    ("function", "options", "tolerance"),
    [
        *((rope, {"layout": layout}, 1e-6) for layout in ("sbhd", "bshd", "thd")),
        (attention, {"layout": "sbhd", "kernel": "fused_attn_fwd"}, 2**-6),
        (attention, {"layout": "thd", "kernel": "fused_attn_fwd"}, 2**-6),
        (attention, {"layout": "sbhd", "kernel": "scaled_masked_softmax_forward"}, 2**-6),
        (fp8_products, {"recipe": "Float8CurrentScaling", "grouped": False}, 0),
        (fp8_products, {"recipe": "Float8CurrentScaling", "grouped": True}, 0),
        (fp8_products, {"recipe": "DelayedScaling", "grouped": True}, 0),
        (swiglu, {}, 1e-6),
        (permutation, {}, 1e-6),
        (adam, {}, 1e-6),
        (adam, {"master_weights": True}, 0),
        (adam, {"master_weights": True, "store_param_remainders": True}, 0),
        *((delayed_scales, {"algorithm": algorithm}, 1e-6) for algorithm in ("max", "most_recent")),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_stand_in_computes_what_upstream_does(function, options, tolerance):
    assert on_one_rank(_seeded, function, options) <= tolerance


def _through_fp8(values):
    from transformer_engine.pytorch.constants import DType
    from transformer_engine.pytorch.tensor.float8_tensor import Float8CurrentScalingQuantizer

    quantizer = Float8CurrentScalingQuantizer(DType.kFloat8E4M3, device="cuda")
    return quantizer(torch.tensor([values], device="cuda")).dequantize().tolist()[0]


def test_fp8_really_rounds_to_eight_bits():
    """The scale is 448 / 896. E4M3 has three bits of mantissa, and its smallest step is 2 ** -9."""
    assert on_one_rank(_through_fp8, [896.0, 2.1, 2.2, -35.0, 2**-8, 2**-10]) == [896, 2, 2.25, -36, 2**-8, 0]
