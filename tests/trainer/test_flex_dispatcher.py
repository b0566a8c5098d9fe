"""The flex dispatcher, over a stand-in for DeepEP. That combines only bf16, so nothing here can be in fp32."""

import pytest
import torch
import torch.distributed as dist

from harness.commands import command
from harness.compare import assemble, assert_close
from harness.device import HAS_TE, MEGATRON
from harness.ranks import on_ranks
from harness.scenarios import hide_flash_linear, merged, parallel, start_trainer, train
from harness.tiny import ATTENTION, GDN

pytestmark = pytest.mark.gpu
FLEX = {"megatron": {"moe_token_dispatcher_type": "flex"}}


def _there_and_back():
    from deep_ep import Buffer

    from mcore_qwen35.compat.device import start_device
    from mcore_qwen35.trainer.groups import join_world

    join_world(start_device(), timeout_minutes=1)
    rank, buffer = dist.get_rank(), Buffer(dist.group.WORLD)
    experts = torch.tensor([[[0, 1], [1, 2], [3, -1]], [[2, 3], [0, 3], [-1, -1]]][rank], device="cuda")
    tokens = (10 * rank + torch.arange(1, 4, device="cuda")).bfloat16()[:, None].repeat(1, 8)
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(experts, 4)
    routes = {"is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert, "topk_idx": experts}
    rows, local, weights, counts, handle, _ = buffer.dispatch(tokens, topk_weights=torch.ones(3, 2).cuda(), **routes)
    return rows[:, 0].tolist(), local.tolist(), weights.tolist(), counts, buffer.combine(rows, handle)[0][:, 0].tolist()


def test_a_token_goes_once_to_each_rank_that_has_any_of_its_experts():
    first, second = on_ranks(2, _there_and_back)
    assert first == ([1, 2, 12], [[0, 1], [1, -1], [0, -1]], [[1, 1], [1, 0], [1, 0]], [2, 2], [1, 4, 3])
    assert second[:2] == ([2, 3, 11, 12], [[-1, 0], [1, -1], [0, 1], [-1, 1]]) and second[3:] == ([2, 3], [11, 24, 0])


@pytest.fixture(scope="module")
def gradients(base):
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}, "data": {"valid": None, "packing": True}}

    def first_step(layers, *changes):
        return assemble(train(base(layers=layers), own, *changes, steps=1, prepare=hide_flash_linear).gradients)

    return first_step


@pytest.mark.versions
def test_its_gradients_are_those_of_all_to_all_within_rounding(gradients):
    """In a second layer, rounding would send a token to another expert."""
    job = (ATTENTION,), parallel(ep=2), {"mtp": {"num_steps": 0}}
    assert_close(gradients(*job, FLEX), gradients(*job), 2**-6)


@pytest.mark.versions
@pytest.mark.skipif(not HAS_TE or MEGATRON < (0, 19), reason="needs Transformer Engine and megatron-core 0.19")
def test_the_other_fast_settings_change_none_of_its_gradients(gradients):
    fields = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True, "moe_router_fusion": True}
    job = (GDN, ATTENTION), FLEX, parallel("Et|t|m|L", pp=2, ep=2), {"mtp": {"num_steps": 2}}
    assert_close(gradients(*job, {"megatron": fields}), gradients(*job), 2**-6)


HYBRID = {"megatron": {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}}
needs_21 = pytest.mark.skipif(
    not HAS_TE or MEGATRON < (0, 21), reason="needs Transformer Engine and megatron-core 0.21"
)


@pytest.mark.versions
def test_hybrid_ep_s_gradients_are_those_of_all_to_all_within_rounding(gradients):
    job = (ATTENTION,), parallel(ep=2), {"mtp": {"num_steps": 0}}
    assert_close(gradients(*job, HYBRID), gradients(*job), 2**-6)


def with_capacity(factor):
    return {"megatron": HYBRID["megatron"] | {"moe_expert_rank_capacity_factor": factor}}


@needs_21
@pytest.mark.versions
def test_a_capacity_drops_no_token_whether_or_not_it_is_enough(base):
    """Each expert's rows are padded to 256, so a rank's four experts need far more than its mean load."""
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}, "data": {"packing": True}, "mtp": {"num_steps": 0}}
    job = merged(base(layers=(ATTENTION,)), own, parallel(ep=2), {"train": {"global_batch_size": 2, "eval_iters": 1}})
    plain, enough, too_small = (
        train(job, changes, {"optimizer": {"lr": 0}}, steps=steps, prepare=hide_flash_linear)
        for changes, steps in ((HYBRID, 1), (with_capacity(32), 1), (with_capacity(1), 4))
    )
    assert enough.metrics[0]["capacity_overflows"] == 0
    assert [row["capacity_overflows"] for row in too_small.metrics] == [2, 2, 2, 0]  # and then it is given up
    for outcome in (enough, too_small):
        assert_close(assemble(outcome.gradients), assemble(plain.gradients), 2**-8)
        assert outcome.validation["valid_lm_loss"] == pytest.approx(plain.validation["valid_lm_loss"], rel=1e-3)


@needs_21
@pytest.mark.versions
@pytest.mark.parametrize(
    ("changes", "words"),
    [({"megatron": {"fp8": "hybrid"}}, "needs bf16 GEMMs"), (parallel(tp=2, ep=2, etp=2), "needs expert TP 1")],
)
def test_a_capacity_is_refused_where_it_would_fail_or_always_overflow(base, changes, words):
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}}
    command("check", base(), own, parallel(ep=2), with_capacity(2), changes).assert_refused(words)


def _waits_of_a_later_step(document):
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

    hide_flash_linear()
    trainer, data = start_trainer(document)
    for _ in range(2):
        COUNTS.clear()
        trainer.step(data.train, prefetch=True)
    return sorted(line.split(":")[0] for line in COUNTS.host_waits.elements())


@needs_21
@pytest.mark.versions
def test_with_a_capacity_the_host_waits_only_for_the_losses_and_the_gradient_norm(base):
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}, "data": {"packing": True}, "mtp": {"num_steps": 0}}
    job = merged(base(layers=(ATTENTION,)), own, parallel(ep=2), {"train": {"global_batch_size": 2}}, with_capacity(32))
    waits, _ = on_ranks(2, _waits_of_a_later_step, job)
    assert waits == ["mcore_qwen35/trainer/step/forward_backward.py", "mcore_qwen35/trainer/step/optimizer.py"]
