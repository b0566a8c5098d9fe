"""The check of each kernel's numbers with which `train` starts."""

import functools
import importlib

import pytest
import torch

from harness.commands import command, into, read_failure
from harness.device import hide
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, parallel
from harness.tiny import ATTENTION, GDN
from mcore_qwen35.errors import RunError

BF16 = {"model": {"backend": "auto", "dtype": "bfloat16"}, "data": {"packing": True}}


def with_a_wrong_gradient(module, name):
    """The function's result stays right, and the gradient that enters it is a tenth too large."""
    module = importlib.import_module(module)
    function = getattr(module, name)

    def wrong(*args, **kwargs):
        result = function(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        if output.requires_grad:
            output.register_hook(lambda grad: grad * 1.1)
        return result

    setattr(module, name, wrong)


def _what_the_check_says(document, prepare):
    from mcore_qwen35.compat.device import start_device
    from mcore_qwen35.trainer.gpu.kernel_check import check_kernels
    from mcore_qwen35.trainer.settings import megatron_settings

    run, device = make_run(document), start_device()
    prepare()
    try:
        check_kernels(run, megatron_settings(run, device.type).transformer, device)
    except RunError as error:
        return str(error)


@pytest.mark.parametrize(
    ("module", "function", "changes", "named"),
    [
        ("delta_rule", "delta_rule", {}, "delta rule"),
        ("causal_conv", "causal_conv", {}, "convolution"),
        ("norm", "rms_norm", {}, "gated norm"),
        ("attention", "causal_attention", {}, "attention"),
        ("experts", "grouped_linear", {}, "grouped GEMM"),
        ("cross_entropy", "linear_cross_entropy", {}, "cross-entropy loss"),
        ("cross_entropy", "linear_total_variation", {"mtp": {"loss": "tv"}}, "total variation loss"),
    ],
)
def test_a_kernel_with_a_wrong_gradient_is_named(base, module, function, changes, named):
    prepare = functools.partial(with_a_wrong_gradient, f"mcore_qwen35.kernels.{module}", function)
    message = on_one_rank(_what_the_check_says, merged(base(), changes), prepare)
    assert f"{named} kernel is wrong: the gradient of" in message and f"torch {torch.__version__[:4]}" in message


def test_a_wrong_kernel_on_one_stage_ends_all_ranks_before_any_weight_loads(base, tmp_path):
    document = merged(base(layers=(ATTENTION, GDN)), parallel("Et|t|mL"), into(tmp_path), {"train": {"train_iters": 1}})
    prepare = functools.partial(with_a_wrong_gradient, "mcore_qwen35.kernels.delta_rule", "delta_rule")
    result = command("train", document, prepare=prepare)
    result.assert_refused("On rank 1", "delta rule kernel is wrong", status=1)
    assert read_failure(tmp_path)["kind"] == "wrong_kernel" and not (tmp_path / "metrics.jsonl").exists()
    command("train", document, {"train": {"check_kernels": False}}, prepare=prepare).succeeded()


def with_a_grouped_gemm_that_spoils_empty_experts():
    from transformer_engine.pytorch.module import grouped_linear

    hide("fla")
    gemm = grouped_linear.general_grouped_gemm

    def spoiling(left, right, outputs, *args, **kwargs):
        result = gemm(left, right, outputs, *args, **kwargs)
        if kwargs.get("layout") == "NT":
            for tokens, weight_gradient in zip(left, outputs, strict=True):
                weight_gradient += not len(tokens)
        return result

    grouped_linear.general_grouped_gemm = spoiling


@pytest.mark.te
@pytest.mark.versions
def test_transformer_engine_s_kernels_pass_and_a_gradient_for_an_empty_expert_does_not(base):
    document = merged(base(layers=(ATTENTION,)), BF16)
    assert on_one_rank(_what_the_check_says, document, functools.partial(hide, "fla")) is None
    message = on_one_rank(_what_the_check_says, document, with_a_grouped_gemm_that_spoils_empty_experts)
    assert "Transformer Engine's grouped GEMM kernel is wrong: the gradient of the weights" in message


def with_a_wrong_flash_linear_attention():
    with_a_wrong_gradient("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")


@pytest.mark.te
@pytest.mark.fla
def test_flash_linear_attention_s_wrong_delta_rule_is_named_with_triton_s_version(base):
    document = merged(base(layers=(GDN,), linear_num_key_heads=1, linear_num_value_heads=1), BF16)
    message = on_one_rank(_what_the_check_says, document, with_a_wrong_flash_linear_attention)
    assert "flash-linear-attention's delta rule kernel is wrong" in message and "triton 3." in message


def with_a_convolution_that_raises():
    from mcore_qwen35.kernels import causal_conv

    causal_conv.causal_conv = lambda *_: 1 / 0


def test_a_kernel_that_raises_is_named_with_its_own_reason(base):
    message = on_one_rank(_what_the_check_says, base(), with_a_convolution_that_raises)
    assert "convolution kernel failed with ZeroDivisionError: division by zero" in message
