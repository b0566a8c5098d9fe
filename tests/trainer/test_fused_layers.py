"""Whole steps through the GPU's fused kernels, in Triton's interpreter. They run in fp32 here, to be held tightly."""

import pytest

from harness.compare import assert_same_training
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN
from tests.trainer.test_cuda_graphs import graphs

pytestmark = [pytest.mark.te, pytest.mark.fla]
PACKED = {"data": {"packing": True}}
GATHER = {"ddp": {"overlap_param_gather": True}}


def fuse_in_fp32():
    from mcore_qwen35.model import attention, gdn, shared_expert
    from mcore_qwen35.trainer import cuda_graphs

    for module in (attention, gdn, shared_expert, cuda_graphs):
        module.uses_flash_linear = lambda config, device_type: True


@pytest.fixture(scope="module")
def job(base):
    def of(*layers, key_heads, **model):
        heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": max(2, key_heads)}
        own = {"model": {"backend": "auto"}, "data": {"valid": None}, "train": {"global_batch_size": 1}}
        return merged(base(layers=layers, **heads, **model), own, {"mtp": {"num_steps": 0}})

    return of


def test_a_state_passed_between_cp_ranks_trains_as_one_rank(job, one_rank):
    document = merged(job(GDN, ATTENTION, key_heads=2), PACKED)
    fused = train(document, parallel(cp=2), GATHER, steps=2, prepare=fuse_in_fp32)
    assert_same_training(fused, one_rank(document, steps=2))


def test_unpacked_rows_pass_their_own_states_through_middle_ranks(job, one_rank):
    rows = {"train": {"global_batch_size": 2, "micro_batch_size": 2}}
    document = merged(job(GDN, key_heads=4, moe=False), rows)
    assert_same_training(train(document, parallel(cp=4), steps=1, prepare=fuse_in_fp32), one_rank(document, steps=1))


def test_tp_ranks_that_share_a_kv_head_train_as_one_rank(job, one_rank):
    document = job(GDN, ATTENTION, key_heads=2, num_key_value_heads=1)
    assert_same_training(train(document, parallel(tp=2), steps=1, prepare=fuse_in_fp32), one_rank(document, steps=1))


def test_a_cuda_graph_of_gdn_follows_documents_that_change(job, one_rank):
    document = merged(job(GDN, ATTENTION, key_heads=1, moe=False), PACKED)
    assert_same_training(train(document, graphs("attn"), prepare=fuse_in_fp32), one_rank(document))
