"""CUDA graphs, on a virtual GPU that replays launches on the memory that they were captured with."""

from functools import partial

import pytest

from harness.commands import command
from harness.compare import assert_same_training
from harness.device import MEGATRON, TE, pretend_to_have_transformer_engine
from harness.ranks import RankError, on_one_rank
from harness.scenarios import merged, parallel, start_trainer, train
from harness.tiny import ATTENTION, GDN

pytestmark = [pytest.mark.te, pytest.mark.skipif(MEGATRON < (0, 18), reason="older releases have other keys")]
FAST = {
    "megatron": {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True, "moe_router_fusion": True},
    "ddp": {"overlap_param_gather": True},
}
needs_19 = pytest.mark.skipif(MEGATRON < (0, 19), reason="older releases have neither the overlap nor the offload")
needs_te_13 = pytest.mark.skipif(TE < (2, 13), reason="older releases can't replay delayed weight gradients")
PACKED = {"data": {"packing": True}}


def graphs(*modules):
    fields = {
        "cuda_graph_impl": "transformer_engine",
        "cuda_graph_modules": list(modules),
        "cuda_graph_warmup_steps": 1,
    }
    return {"megatron": fields}


@pytest.fixture(scope="module")
def job(base):
    own = {"model": {"backend": "auto"}, "train": {"global_batch_size": 4, "eval_iters": 1}, "mtp": {"num_steps": 2}}
    return merged(base(layers=(GDN, ATTENTION)), own)


@pytest.mark.parametrize(
    ("modules", "data", "others"),
    [
        (["attn", "moe_router"], {}, parallel(tp=2)),
        (["moe_router"], PACKED, parallel("Ett|mL")),
        pytest.param(
            ["attn", "moe_router"],
            {},
            FAST | parallel("E|tt|m|L", pp=2, ep=2),
            marks=[pytest.mark.versions, needs_19, needs_te_13],
        ),
    ],
    ids=["TP2", "packed", "with the other fast settings"],
)
def test_it_trains_as_one_rank_without_them(job, one_rank, modules, data, others):
    assert_same_training(train(job, data, graphs(*modules), others), one_rank(job, data))


def _launches(document, then_more=False):
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

    trainer, data = start_trainer(document)
    for _ in range(3):
        COUNTS.clear()
        trainer.step(data.train)
    if then_more:
        trainer.pipeline.forward_backward(data.train, 0)
    return COUNTS.kernels["graph"], COUNTS.launches.total()


def test_each_part_is_one_launch_each_way_and_only_in_the_captured_order(job):
    job = merged(job, {"train": {"global_batch_size": 1}})
    graphed = merged(job, graphs("attn", "moe_router"))
    (replays, fewer), (_, launches) = (on_one_rank(_launches, each) for each in (graphed, job))
    assert replays == 2 * 3 * 2 and fewer < launches
    with pytest.raises(RankError, match="another order than their CUDA graphs"):
        on_one_rank(_launches, graphed, True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (PACKED, "unless GDN runs on flash-linear-attention"),
        (graphs("mlp"), "cuda_graph_modules from attn, moe_router"),
        ({"train": {"trainable": "lora"}}, "no adapters"),
        ({"megatron": {"hidden_dropout": 0.1}}, "seeds new generators"),
    ],
)
def test_where_they_cannot_work_the_reason_is_given(base, changes, words):
    command("check", base(moe=False), {"model": {"backend": "auto"}}, graphs("attn"), changes).assert_refused(words)


@needs_19
def test_delayed_weight_gradients_are_refused_where_transformer_engine_cannot_capture_them(job):
    documents = job, graphs("attn"), FAST, parallel(ep=2)
    result = command("check", *documents, prepare=partial(pretend_to_have_transformer_engine, "2.12.0"))
    result.assert_refused("delay_wgrad_compute", "Transformer Engine 2.13")


@needs_19
def test_they_wait_for_a_growing_batch_which_offload_follows(job, one_rank):
    ramp = {"train": {"rampup_batch_size": [1, 1, 1], "global_batch_size": 2}}
    offload = {
        "fine_grained_activation_offloading": True,
        "offload_modules": ["moe_act"],
        "min_offloaded_tensor_size": 1,
    }
    assert_same_training(train(job, ramp, graphs("attn"), {"megatron": offload}), one_rank(job, ramp))
