"""The settings that only a GPU run has, and the commands' GPU branches, on the virtual GPU."""

import functools
import json

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics
from harness.compare import assemble, assert_close, assert_same_training
from harness.device import hide
from harness.drafters import DFLASH
from harness.pictures import pictured_rows, write_seeing_model
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN, write_rows

pytestmark = pytest.mark.te

WITHOUT_FLA = functools.partial(hide, "fla")
BF16 = {"model": {"dtype": "bfloat16"}}


@pytest.fixture(scope="module")
def short(base):
    own = {
        "model": {"backend": "transformer_engine"},
        "data": {"valid": None, "packing": True},
        "train": {"global_batch_size": 2},
        "optimizer": {"lr_decay_style": "constant"},
    }
    return lambda layers=(GDN, ATTENTION), **model: merged(base(layers=layers, **model), own)


def launch(*documents, name="train", **options):
    return command(name, *documents, prepare=WITHOUT_FLA, timeout=600, **options).succeeded()


def until(iteration):
    return {"train": {"train_iters": iteration}}


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"recompute_granularity": "selective", "recompute_modules": ["layernorm", "moe_act", "core_attn"]}, {}),
        ({"moe_router_fusion": False, "fused_residual_rmsnorm": True}, {"tp": 2, "ep": 2}),
        ({"moe_shared_expert_overlap": True}, {"tp": 2, "ep": 2}),
        ({"use_te_activation_func": True, "moe_token_dispatcher_type": "allgather"}, {}),
        ({"deterministic_mode": True, "disable_bf16_reduced_precision_matmul": True}, {}),
        (dict.fromkeys(("apply_rope_fusion", "moe_permute_fusion", "gradient_accumulation_fusion"), False), {}),
    ],
    ids=lambda value: next(iter(value), ""),
)
def test_setting_changes_no_gradient(short, one_rank, settings, sizes):
    outcome = train(short(), {"megatron": settings}, parallel(**sizes), steps=2)
    assert_same_training(outcome, one_rank(short(), steps=2))


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param({}, marks=pytest.mark.versions),
        {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16", "store_param_remainders": False},
        pytest.param({"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.1}, marks=pytest.mark.versions),
    ],
    ids=["remainders", "bf16 moments", "offload"],
)
def test_precision_aware_optimizer_steps_as_the_plain_one_and_resumes_exactly(short, tmp_path, optimizer):
    plain = merged(short(moe=False), BF16)
    document = merged(plain, {"optimizer": {"use_precision_aware_optimizer": True, **optimizer}})
    launch(plain, until(1), into(tmp_path / "plain"))
    launch(document, until(1), into(tmp_path / "resumed"))
    first, expected = (read_checkpoint(tmp_path / name) for name in ("resumed", "plain"))
    assert_close(first, expected, 2**-7)
    assert_close(
        *(
            {key: held[key] for key in held if "exp_avg" not in key and held[key].dtype == torch.float32}
            for held in (first, expected)
        ),
        1e-6,
    )
    for name in ("resumed", "unbroken"):
        launch(document, until(3), into(tmp_path / name))
    assert_identical(read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "unbroken"))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    model = write_seeing_model(folder / "model", layers=(GDN, ATTENTION), num_experts=4, num_experts_per_tok=4)
    return {
        "model": {"path": str(model)},
        "data": {"train": str(write_rows(folder / "rows.jsonl", pictured_rows(folder)))},
    }


@pytest.mark.parametrize(
    "feature",
    [
        {"train": {"trainable": {"language_model": "lora", "vision": "full"}}},
        {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2, "loss": "kl"}},
        merged(DFLASH, {"dflash": {"block_size": 3}}),
    ],
    ids=["LoRA and the tower", "head only", "DFlash"],
)
def test_feature_with_images_in_bf16_is_near_the_torch_backend_in_fp32(short, seeing, feature):
    document = merged(short(), seeing, feature)
    narrow = train(document, BF16, parallel("Et|tmL"), steps=1, prepare=WITHOUT_FLA)
    exact = train(document, {"model": {"backend": "torch"}}, steps=1)
    for name in ("lm_loss", "mtp_loss" if exact.metrics[0]["mtp_loss"] else "dflash_loss"):
        assert narrow.metrics[0][name] == pytest.approx(exact.metrics[0][name], rel=2**-7)
    ours, theirs = (
        torch.cat([held.flatten() for _, held in sorted(assemble(x.gradients).items())]) for x in (narrow, exact)
    )
    assert (ours - theirs).norm() / theirs.norm() < 2**-3


def test_auto_measures_with_the_gpus_clock_and_allocator_and_the_trace_is_written(short, tmp_path):
    own = {"output": {"trace": True}, "train": {"train_iters": 3}}
    result = launch(short(), parallel("auto", 2), own, into(tmp_path))
    costs = json.loads((tmp_path / "costs.json").read_text())
    assert (costs["device"], costs["on_gpu"], costs["memory_bytes"]) == ("virtual H100", True, 80 * 2**30), result.err
    assert all(part["kept"] > 0 for name, part in costs["parts"].items() if name in ("gdn", "attention"))
    assert all(row["peak_memory_bytes"] > 0 for row in read_metrics(tmp_path))
