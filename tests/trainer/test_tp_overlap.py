"""`tp_comm_overlap`, over a stand-in for Userbuffers. Those take only bf16."""

import pytest

from harness.commands import command
from harness.compare import assert_same_training
from harness.device import MEGATRON
from harness.scenarios import hide_flash_linear, merged, parallel, train
from harness.tiny import ATTENTION, GDN

pytestmark = pytest.mark.te
OVERLAP = {"megatron": {"tp_comm_overlap": True}}
ROUTERS_ONLY = {"train": {"trainable": {"language_model": "frozen", "router": "full"}}}
DELAYED = {"megatron": {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}}


@pytest.fixture(scope="module")
def job(base):
    own = {"model": {"backend": "auto", "dtype": "bfloat16"}, "data": {"packing": True}, "mtp": {"num_steps": 2}}
    short = {"train": {"global_batch_size": 2, "eval_iters": 1}}
    return lambda **model: merged(base(layers=(GDN, ATTENTION), **model), own, short)


@pytest.mark.parametrize(
    ("model", "others"),
    [
        pytest.param({}, parallel(tp=2, ep=2), marks=pytest.mark.versions, id="experts"),
        pytest.param({"moe": False}, parallel(tp=2) | {"train": {"trainable": "lora"}}, id="dense, LoRA"),
        pytest.param({}, parallel(tp=2) | ROUTERS_ONLY, id="through frozen layers"),
        pytest.param(
            {},
            parallel(tp=2, ep=2) | DELAYED,
            marks=pytest.mark.skipif(MEGATRON < (0, 19), reason="no overlap"),
            id="delayed",
        ),
    ],
)
def test_it_trains_as_without_it(job, model, others):
    overlapped, plain = (train(job(**model), others, own, prepare=hide_flash_linear) for own in (OVERLAP, {}))
    assert_same_training(overlapped, plain)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (parallel(), "needs TP above 1, with sequence_parallel"),
        (parallel(tp=2) | ROUTERS_ONLY | {"megatron": {"tp_comm_bulk_wgrad": True}}, "a frozen layer's input gradient"),
        (parallel(tp=2) | {"model": {"dtype": "float32"}}, "bfloat16"),
    ],
)
def test_where_it_cannot_work_the_reason_is_given(job, changes, words):
    command("check", job(), OVERLAP, changes).assert_refused(words)


def test_check_builds_it_without_its_buffers(job):
    assert "Every stage builds" in command("check", job(), OVERLAP, parallel(tp=2)).succeeded().out
