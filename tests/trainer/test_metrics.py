"""Speed, balance and routing, as they are logged."""

import os
import time

import pytest
import torch

from harness.commands import command, into, read_metrics
from harness.reference import Reference
from harness.scenarios import make_run, parallel
from harness.tiny import SEQ, write_rows
from mcore_qwen35.trainer.step.flops import step_flops


def slow_down_rank_1():
    from mcore_qwen35.pipeline.chunk import ModelChunk

    preprocess = ModelChunk.preprocess
    if os.environ["RANK"] == "1":
        ModelChunk.preprocess = lambda *arguments: time.sleep(0.3) or preprocess(*arguments)


def test_speed_memory_and_busy_share_are_logged_for_each_pipeline_rank(base, tmp_path):
    own = {"cluster": {"device": {"memory_gib": 1, "tflops": 0.5}}, "train": {"global_batch_size": 4}}
    started = time.time()
    command("train", base(), parallel("Etttt|m|L"), own, into(tmp_path), prepare=slow_down_rank_1).succeeded()
    for row in read_metrics(tmp_path):
        assert started < (started := row["wall_time"]) < time.time()
        assert row["tokens_per_second"] == row["tokens"] / row["step_seconds"]
        assert row["mfu"] == row["tflops_per_gpu"] / 0.5 == pytest.approx(row["flops"] / row["step_seconds"] / 1.5e12)
        assert all(row[f"peak_memory_bytes/pp{rank}"] > 2**20 for rank in range(3))
    assert row["busiest_rank"] == 1 and 4 * 0.3 / row["step_seconds"] < row["busy_share/pp1"] < 1


@pytest.mark.versions
def test_expert_loads_and_z_losses_are_those_of_transformers_routers(base, tmp_path):
    ids = torch.randint(96, (4, SEQ), generator=torch.Generator().manual_seed(0))
    own = {
        "data": {"train": str(write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in ids.tolist()]))},
        "train": {"global_batch_size": 4, "train_iters": 1},
        "megatron": {"moe_z_loss_coeff": 1e-3, "moe_per_layer_logging": True},
        "optimizer": {"log_num_zeros_in_grad": True},
    }
    command("train", base(), parallel("Ett|ttmL", tp=2, ep=2), own, into(tmp_path)).succeeded()
    (row,), model = read_metrics(tmp_path), Reference(base()["model"]["path"]).model
    on_two_ranks = []
    for layer, logits in enumerate(model(ids, output_router_logits=True).router_logits):
        loads = logits.topk(3).indices.flatten().bincount(minlength=8)
        assert row[f"moe/max_expert_load_layer_{layer}"] == pytest.approx(loads.max() / loads.float().mean())
        assert row[f"moe/z_loss_layer_{layer}"] == pytest.approx(logits.logsumexp(-1).square().mean().item(), rel=1e-4)
        on_two_ranks.append(int(loads.view(2, 4).sum(1).max()) / int(loads.sum() / 2))
    # The head's layer is in the mean too, and its busier rank has between one and two times the mean.
    assert sum(on_two_ranks) + 1 <= 5 * row["expert_imbalance"] + 1e-6 < sum(on_two_ranks) + 2
    names = ("load_balancing_loss", "z_loss", "max_expert_load")
    balance, z, load = ([row[f"moe/{name}_layer_{layer}"] for layer in range(5)] for name in names)
    assert row["flops"] == step_flops(make_run(base()).description, 4, 4 * SEQ, SEQ, [4 * (SEQ - 1), 4 * (SEQ - 2)])
    assert min(balance) > 0 and row["num_zeros_in_grad"] >= 0
    assert (row["router_loss"], row["z_loss"], row["max_expert_load"]) == pytest.approx(
        (sum(balance), sum(z), max(load))
    )
