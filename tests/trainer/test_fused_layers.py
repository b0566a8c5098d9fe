"""Whole steps through the GPU's fused kernels, in Triton's interpreter. They run in fp32 here, to be held tightly."""

import pytest
import torch

from harness import host
from harness.commands import command, has_trained, into
from harness.compare import assert_same_training
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN, text_config
from mcore_qwen35.model.architecture.language_model import read_architecture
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


def fuse_and_pass_no_gradient_between_ranks():
    from mcore_qwen35.kernels import flash_linear

    fuse_in_fp32()
    across_ranks = flash_linear.delta_rule_across_ranks

    def with_a_local_gradient(inputs, group):
        local = flash_linear.delta_rule(inputs)
        return across_ranks(inputs, group).detach() + (local - local.detach())

    flash_linear.delta_rule_across_ranks = with_a_local_gradient


def test_a_state_that_is_passed_wrongly_stops_the_run_before_its_first_step(job, tmp_path):
    documents = job(GDN, key_heads=2, moe=False), parallel(cp=2), into(tmp_path)
    result = command("train", *documents, prepare=fuse_and_pass_no_gradient_between_ranks, timeout=400)
    result.assert_refused("context-parallel delta rule kernel is wrong: the gradient of", status=1)
    assert not has_trained(tmp_path)()


def errors_of_passing_the_state():
    host.start_megatron(cp=3)
    from megatron.core.parallel_state import get_context_parallel_group

    from mcore_qwen35.model.kernel_check.across_ranks import delta_rule_across_ranks
    from mcore_qwen35.model.kernel_check.cases import KernelSetup
    from mcore_qwen35.model.kernel_check.comparison import errors_of

    model = read_architecture(text_config(linear_num_key_heads=1, linear_num_value_heads=2), "the model")
    device = torch.device("cuda", torch.cuda.current_device())
    setup = KernelSetup(model, device, torch.bfloat16, seq_length=3 * 80, micro_batch=2, packed=False, cp=3)
    return errors_of(delta_rule_across_ranks(setup, get_context_parallel_group()))


def test_a_state_that_is_passed_rightly_in_bf16_is_well_within_the_start_up_checks_limit():
    for errors in on_ranks(3, errors_of_passing_the_state):
        assert len(errors) == 6 and max(errors.values()) < 2**-6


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
