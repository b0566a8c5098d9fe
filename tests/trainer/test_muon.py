"""Megatron's Muon, which needs emerging-optimizers."""

import pytest
import torch

from harness.commands import command, into, read_checkpoint
from harness.compare import assemble, assert_close, assert_same_training
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN
from tests.trainer.test_gpu_settings import launch, until

pytestmark = pytest.mark.te


@pytest.fixture(scope="module")
def job(base):
    muon = {"optimizer": "muon", "muon_fp32_matmul_prec": "highest", "lr_decay_style": "constant"}
    own = {"model": {"backend": "auto"}, "data": {"valid": None}, "train": {"global_batch_size": 4}, "optimizer": muon}
    return merged(base(layers=(GDN, ATTENTION)), own)


@pytest.mark.parametrize("sizes", [parallel("E|ttm|L", pp=3), parallel(tp=2, ep=2)], ids=["E|ttm|L", "TP2 EP2"])
def test_it_trains_as_one_rank(job, one_rank, sizes):
    assert_same_training(train(job, sizes), one_rank(job))


def test_a_matrix_takes_an_orthogonal_step_and_a_table_takes_adams(job):
    plain = {"optimizer": {"weight_decay": 0, "clip_grad": 1e9}}
    before, after = assemble(train(job, steps=0).weights), train(job, plain, steps=1)
    gradients, weights = assemble(after.gradients), assemble(after.weights)
    steps = {key: (before[key] - weights[key]) / 1e-2 for key in before}
    table, matrix = (next(key for key in steps if word in key) for word in ("word_embeddings", "out_proj.weight"))
    assert_close({0: steps[table]}, {0: gradients[table] / (gradients[table].abs() + 1e-3)}, 1e-3)
    gate = next(key for key in steps if "gate_weight" in key)
    assert_close({0: steps[gate]}, {0: gradients[gate] / (gradients[gate].abs() + 1e-3)}, 1e-3)
    left, _, right = torch.linalg.svd(gradients[matrix], full_matrices=False)
    assert torch.cosine_similarity(steps[matrix].flatten(), (left @ right).flatten(), dim=0) > 0.95


def test_its_momentum_resumes_under_another_layout_and_not_under_adam(job, tmp_path):
    launch(job, until(1), into(tmp_path / "resumed"))
    launch(job, parallel(tp=2), until(2), into(tmp_path / "resumed"))
    launch(job, until(2), into(tmp_path / "unbroken"))
    resumed, unbroken = (read_checkpoint(tmp_path / name) for name in ("resumed", "unbroken"))
    assert any("momentum_buffer" in key for key in resumed)
    assert_close(resumed, unbroken)
    adam = job | {"optimizer": {"lr": 1e-2}}
    command("train", adam, until(3), into(tmp_path / "resumed")).assert_refused("optimizer.optimizer")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ddp": {"overlap_param_gather": True}}, "overlap_param_gather cuts them up"),
        ({"model": {"backend": "torch"}}, "Megatron would give them to Adam"),
        (parallel(tp=4), "muon_split_qkv: false"),
        ({"optimizer": {"optimizer": "adam"}}, "has no effect without optimizer.optimizer: muon"),
    ],
)
def test_where_it_would_take_another_step_it_is_refused(job, changes, words):
    command("check", job, changes).assert_refused(words)
