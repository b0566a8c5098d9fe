"""FP8 on the virtual GPU, which rounds to 8 bits as the real kernels do."""

import functools
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics
from harness.compare import assert_close
from harness.device import hide
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel
from harness.tiny import ATTENTION, GDN, ragged_rows, write_rows
from mcore_qwen35.planner.gpu_check import parity

pytestmark = pytest.mark.te

# Every product's sizes are multiples of 16, at TP2 too.
MODEL = {
    "layers": (GDN, ATTENTION),
    "linear_num_value_heads": 16,
    "linear_value_head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}
ROWS = ragged_rows(3, seed=1, longest=10)
DELAYED = {"megatron": {"fp8_recipe": "delayed", "fp8_amax_history_len": 4, "fp8_amax_compute_algo": "max"}}


def launch(*documents):
    return command("train", *documents, prepare=functools.partial(hide, "fla"), timeout=600).succeeded()


def until(iteration):
    return {"train": {"train_iters": iteration}}


@pytest.fixture(scope="module")
def job(model_folder, tmp_path_factory):
    rows = str(write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS))
    own = {
        "model": {"path": str(model_folder(**MODEL))},
        "data": {"train": rows, "seq_length": 32},
        "train": {"global_batch_size": 2},
        "megatron": {"fp8": "hybrid"},
        "optimizer": {"lr": parity.LEARNING_RATES["bfloat16"]},
    }
    return merged(parity.SETTINGS, own)


@pytest.mark.versions
def test_tensorwise_follows_transformers_to_within_eight_bits(job, tmp_path):
    document = merged(job, {"megatron": {"fp8_recipe": "tensorwise"}}, parallel(tp=2, ep=2))
    exact = parity.transformers_steps(Reference(job["model"]["path"]), ROWS, "bfloat16")
    steps = parity.our_steps(launch, tmp_path, document, (1, 3))
    found = parity.named_as_transformers(steps, make_run(document).architecture, exact)
    ours, theirs = (
        torch.cat([steps.gradients[1][name].flatten() for name in exact.weights]) for steps in (found, exact)
    )
    # So narrow a model magnifies rounding: transformers' own bf16 gradient is 3% off.
    assert 2**-4 < (ours - theirs).norm() / theirs.norm() < 2**-1
    assert found.losses == pytest.approx(exact.losses, rel=parity.LOSS_LIMITS["FP8"])
    assert exact.losses[0] / exact.losses[2] > 1.2  # so a step on cached weights would fail that


@pytest.fixture(scope="module")
def stopped(job, tmp_path_factory):
    """Its validation leaves maxima that no step has reduced yet."""
    folder = tmp_path_factory.mktemp("stopped")
    validation = {"data": {"valid": job["data"]["train"]}, "train": {"eval_interval": 2}}
    document = merged(job, DELAYED, validation, parallel(ep=2))
    launch(document, until(2), into(folder))
    return document, folder


def test_delayed_scales_are_saved_and_the_resumed_run_equals_the_unbroken_one(stopped, tmp_path):
    document, folder = stopped
    scales = read_checkpoint(folder)["fp8.decoder.layers.1.mlp.experts.linear_fc1.scaling_fwd"]
    assert scales.shape == (1 + 4, 4, 3)
    assert torch.allclose(scales[0, :, :2], 448 / scales[2:, :, :2].amax(0), rtol=0.2)
    shutil.copytree(folder, tmp_path / "resumed")
    for name in ("resumed", "unbroken"):
        assert "FP8 scales" not in launch(document, until(3), into(tmp_path / name)).err
    assert_identical(read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "unbroken"))


def test_delayed_scales_resume_in_another_layout(stopped, tmp_path):
    document, folder = stopped
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    launch(document, parallel("Et|tmL"), until(3), into(tmp_path))
    before, after = read_checkpoint(folder), read_checkpoint(tmp_path)
    histories = [key for key in before if key.startswith("fp8.decoder.") and key.endswith("fwd")]
    assert len(histories) == 13 and len(read_metrics(tmp_path)) == 3
    # The step's two micro-batches have each pushed the inputs' history on by a row.
    assert all(torch.equal(after[key][2, :, 0], before[key][4, :, 0]) for key in histories)
    assert sum(bool(before[key][4, :, 0].all()) for key in histories) == 12  # all but the core attention


def test_a_checkpoint_without_such_scales_resumes_with_a_warning(stopped, tmp_path):
    document, folder = stopped
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    longer = {"megatron": {"fp8_amax_history_len": 8}}
    assert "no FP8 scales" in launch(document, longer, parallel(), until(3), into(tmp_path)).err


@pytest.mark.parametrize(("recipe", "steps"), [("tensorwise", 2), ("delayed", 1)])
def test_recomputing_the_head_changes_no_gradient(job, tmp_path, recipe, steps):
    """Delayed scales move on between draft steps only where those aren't recomputed, and so round differently."""
    own = {"mtp": {"num_steps": steps}, "train": {"trainable": "mtp"}, "megatron": {"fp8_recipe": recipe}}
    for name, settings in (("kept", {}), ("recomputed", {"recompute_granularity": "full"})):
        launch(job, own, {"megatron": settings}, until(2), into(tmp_path / name))
    kept, recomputed = (
        {key: held for key, held in read_checkpoint(tmp_path / name).items() if ".exp_avg.mtp" in key}
        for name in ("kept", "recomputed")
    )
    assert_close(recomputed, kept, 2**-6)


@pytest.mark.versions
def test_weights_in_fp8_start_from_the_loaded_ones_are_saved_unrounded_and_resume_exactly(job, tmp_path):
    wide = merged(job, {"megatron": {"fp8_recipe": "tensorwise"}}, parallel(ep=2))
    narrow = merged(wide, {"ddp": {"fp8_param_gather": True}})
    for name, document in (("wide", wide), ("narrow", narrow)):
        launch(document, until(1), into(tmp_path / name))
    # Either way, the products read the bf16 weights rounded to 8 bits.
    assert_close(read_checkpoint(tmp_path / "narrow"), read_checkpoint(tmp_path / "wide"), 1e-6)
    for name, document in (("narrow", narrow), ("unbroken", narrow), ("wide", wide)):
        launch(document, until(3), into(tmp_path / name))
    assert_identical(read_checkpoint(tmp_path / "narrow"), read_checkpoint(tmp_path / "unbroken"))
    assert_close(read_checkpoint(tmp_path / "narrow"), read_checkpoint(tmp_path / "wide"), 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (DELAYED, "would round them at a scale of 1"),
        ({"train": {"trainable": "lora"}}, "A frozen weight has no master"),
        ({"optimizer": {"use_precision_aware_optimizer": True, "optimizer_cpu_offload": True}}, "master weights on"),
        ({"ddp": {"fp8_param_gather": False}}, "are one setting"),
    ],
)
def test_weights_in_fp8_are_refused_where_they_would_lose_bits(job, options, words):
    narrow = {"megatron": {"fp8_param": True, "fp8_recipe": "tensorwise"}}
    command("check", job, narrow, options).assert_refused(words)
