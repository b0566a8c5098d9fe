"""All of Megatron's fast settings at once, in the bf16 that DeepEP and Userbuffers need."""

import pytest

from harness.compare import assert_same_training
from harness.scenarios import hide_flash_linear, merged, parallel, train
from harness.tiny import ATTENTION, GDN
from tests.trainer.test_cuda_graphs import graphs

pytestmark = [pytest.mark.te]


def test_those_that_only_move_work_change_no_gradient(base):
    """The settings that add numbers up in another order are on for both runs: in bf16 they would differ by rounding."""
    fields = {"moe_token_dispatcher_type": "flex", "moe_router_fusion": True, "overlap_moe_expert_parallel_comm": True}
    fields |= graphs("attn", "moe_router")["megatron"]
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}, "train": {"global_batch_size": 2, "eval_iters": 1}}
    own["optimizer"] = {"use_distributed_optimizer": True}
    job = merged(
        base(layers=(GDN, ATTENTION)), own, {"megatron": fields}, parallel(tp=2, ep=2), {"mtp": {"num_steps": 2}}
    )
    others = {
        "delay_wgrad_compute": True,
        "tp_comm_overlap": True,
        "fine_grained_activation_offloading": True,
        "offload_modules": ["expert_fc1", "moe_act"],
        "min_offloaded_tensor_size": 1,
    }
    fast = {"megatron": others, "ddp": {"overlap_param_gather": True}}
    assert_same_training(*(train(job, changes, prepare=hide_flash_linear) for changes in (fast, {})))
