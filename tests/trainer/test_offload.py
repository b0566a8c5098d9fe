"""Fine-grained offload of activations, on the virtual GPU."""

from functools import partial

import pytest

from harness.commands import command
from harness.compare import assert_same_training
from harness.device import MEGATRON, TE, pretend_to_have_transformer_engine
from harness.ranks import on_one_rank
from harness.scenarios import merged, parallel, start_trainer, train
from harness.tiny import ATTENTION, GDN

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(MEGATRON < (0, 19), reason="older releases can't pause it"),
    pytest.mark.skipif(TE < (2, 15), reason="older releases lose DDP's marks on the weights"),
]
MODULES = ["qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"]


def offloading(modules=MODULES):
    fields = {"fine_grained_activation_offloading": True, "offload_modules": modules, "min_offloaded_tensor_size": 1}
    return {"megatron": fields}


@pytest.fixture(scope="module")
def short(base):
    own = {"model": {"backend": "auto"}, "data": {"packing": True}, "train": {"global_batch_size": 4, "eval_iters": 1}}
    return merged(base(layers=(GDN, ATTENTION)), own, {"mtp": {"num_steps": 2}})


FAST = {
    "megatron": {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True, "moe_router_fusion": True},
    "ddp": {"overlap_param_gather": True},
}


@pytest.mark.parametrize(
    "others",
    [parallel("E|ttm|L"), pytest.param(FAST | parallel("Et|t|m|L", pp=2, ep=2), marks=pytest.mark.versions)],
    ids=["alone", "with the other fast settings"],
)
def test_it_trains_as_one_rank_without_it(short, one_rank, others):
    assert_same_training(train(short, offloading(), others), one_rank(short))


def _bytes_kept(document):
    import torch

    trainer, data = start_trainer(document)
    kept, before = [], torch.cuda.memory_allocated()
    trainer.stages[0].register_forward_hook(lambda *_: kept.append(torch.cuda.memory_allocated() - before))
    trainer.step(data.train)
    return kept[0]


def test_each_part_of_the_mixers_frees_memory(short):
    document = merged(short, {"train": {"global_batch_size": 1}})
    kept = [on_one_rank(_bytes_kept, merged(document, offloading(MODULES[:count]))) for count in (1, 2, 3)]
    assert on_one_rank(_bytes_kept, document) > kept[0] > kept[1] > kept[2]


def test_it_is_refused_where_nothing_is_kept(short):
    result = command("check", short, offloading(), {"train": {"trainable": "mtp"}})
    result.assert_refused("Frozen layers keep no activations")


def test_it_is_refused_with_an_older_transformer_engine(short):
    result = command("check", short, offloading(), prepare=partial(pretend_to_have_transformer_engine, "2.14.1"))
    result.assert_refused("needs Transformer Engine 2.15")
