"""The main job on the virtual GPU, with the default fusions, against transformers."""

import functools

import pytest
import torch

from harness.commands import command, read_safetensors
from harness.compare import assert_close, assert_same_training
from harness.device import MEGATRON, hide
from harness.ranks import RankError
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, train
from harness.tiny import ATTENTION, GDN, ragged_rows, write_rows
from mcore_qwen35.planner.gpu_check import parity

ENGINE = {"model": {"backend": "transformer_engine"}}
SIX_LAYERS = (GDN, GDN, ATTENTION, GDN, GDN, ATTENTION)
ROWS = [row for row in ragged_rows(12, seed=1, longest=12) if max(row["labels"][2:], default=-1) >= 0][:4]
UNPACKED = {"data": {"packing": False, "seq_length": 12}, "train": {"micro_batch_size": 2, "global_batch_size": 4}}
PACKED = {"data": {"packing": True, "seq_length": 48}, "train": {"global_batch_size": 2}}  # one pack, twice
MTP_ALONE, INTERLEAVED = parallel("Et*6|m|L"), parallel("Ett|tt|tt|mL", pp=2, tp=2, ep=2)
WITHOUT_FLA = functools.partial(hide, "fla")


@pytest.fixture(scope="module")
def job(model_folder, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return lambda **model: {
        "model": {"path": str(model_folder(**model)), "dtype": "float32"},
        "data": {"train": str(rows)},
    }


@functools.cache
def theirs(path, run_dtype="float32", dtype=torch.float32):
    return parity.transformers_steps(Reference(path, dtype), ROWS, run_dtype)


def ours(folder, document, stops, prepare=None):
    def launch(document):
        command("train", document, prepare=prepare, timeout=600).succeeded()

    steps = parity.our_steps(launch, folder, document, stops)
    return parity.named_as_transformers(steps, make_run(document).architecture, theirs(document["model"]["path"]))


@pytest.mark.te
@pytest.mark.parametrize(
    ("sizes", "data", "stops"),
    [
        (MTP_ALONE, UNPACKED, (1, 3)),
        (MTP_ALONE, PACKED, (2, 3)),
        (INTERLEAVED, UNPACKED, (2, 3)),
        pytest.param(INTERLEAVED, PACKED, (2, 3), marks=pytest.mark.versions),
    ],
    ids=["Et*6|m|L", "Et*6|m|L, packed", "interleaved TP2 EP2", "interleaved TP2 EP2, packed"],
)
def test_three_steps_with_a_resume_and_an_export_equal_transformers(job, tmp_path, sizes, data, stops):
    """The norms' epsilon is large, since six layers of norms over values near zero magnify rounding.

    When its weights move by one bit, transformers' own gradients move by 1.6e-4 with the usual one, and by 1.3e-5 here.
    """
    document = merged(job(layers=SIX_LAYERS, rms_norm_eps=1e-2), ENGINE, sizes, data, {"output": {"export": True}})
    found, exact = ours(tmp_path, document, stops), theirs(document["model"]["path"])
    assert found.losses == pytest.approx(exact.losses, rel=1e-5)
    assert exact.losses[0] / exact.losses[2] > 1.001  # so a step on stale weights would fail that
    for step in stops:
        assert_close(found.gradients[step], exact.gradients[step], 1e-4)
    assert_close(read_safetensors(tmp_path / "hf"), exact.weights, 1e-4)


@pytest.mark.gpu
def test_the_torch_backend_with_apex_and_overlapped_gathers_equals_transformers(job, tmp_path):
    own = {"model": {"backend": "torch"}, "ddp": {"overlap_param_gather": True}, "train": {"async_save": True}}
    document = merged(job(layers=(GDN, ATTENTION)), own, parallel("Et|tmL", ep=2), PACKED)
    findings = parity.compare(ours(tmp_path, document, (2, 3)), theirs(document["model"]["path"]), 1e-5, 1e-4)
    assert findings.passed, findings


@pytest.mark.te
@pytest.mark.parametrize(
    ("sizes", "data", "prepare"),
    [
        pytest.param(parallel("Ett|mL"), PACKED | {"train": {"global_batch_size": 1}}, None, marks=pytest.mark.fla),
        (parallel(tp=2, ep=2), UNPACKED, WITHOUT_FLA),
    ],
    ids=["packed, flash-linear-attention", "TP2 EP2"],
)
def test_bf16_is_within_three_times_transformers_own_error(job, tmp_path, sizes, data, prepare):
    """All experts are active, so that rounding sends no token to another."""
    model = job(
        layers=(GDN, ATTENTION),
        num_experts=4,
        num_experts_per_tok=4,
        moe_intermediate_size=16,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    )
    document = merged(model, ENGINE, {"model": {"dtype": "bfloat16"}}, sizes, data)
    exact, narrow = (theirs(document["model"]["path"], "bfloat16", dtype) for dtype in (torch.float32, torch.bfloat16))
    findings = parity.compare(ours(tmp_path, document, (2, 3), prepare), exact, 2**-7, narrow)
    assert findings.passed, findings


def leave_positions_on_the_host():
    from mcore_qwen35.pipeline import chunk as stage

    angles = stage.rotary_angles
    stage.rotary_angles = lambda model, positions: angles(model, positions.cpu())


def swap_gate_and_up():
    from megatron.core.transformer.moe import experts

    fused = experts.weighted_bias_swiglu_impl
    experts.weighted_bias_swiglu_impl = lambda x, *others: fused(x.roll(x.shape[-1] // 2, -1), *others)


@pytest.mark.te
def test_a_tensor_left_on_the_host_stops_the_run(job):
    with pytest.raises(RankError, match="on the host"):
        train(job(layers=(ATTENTION,)), ENGINE, PACKED, steps=1, prepare=leave_positions_on_the_host)


@pytest.mark.te
def test_swapped_gate_and_up_halves_in_the_fused_call_fail_the_comparison(job, tmp_path):
    document = merged(job(layers=(ATTENTION,)), ENGINE, PACKED)
    found, exact = ours(tmp_path, document, (3,), swap_gate_and_up), theirs(document["model"]["path"])
    assert parity.compare(found, exact, 1e-4, 1e-4).figures["worst_gradient"]["error"] > 0.1


def send_the_output_itself():
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    from mcore_qwen35.trainer.step import forward_backward as pipeline

    pipeline.PlannedCommunicator = lambda group, config, *others: P2PCommunicator(group, config)
    P2PCommunicator.wait_for_sends = lambda communicator: None


@pytest.mark.gpu
def test_an_output_outlives_its_overlapped_send(job):
    """Before megatron-core 0.18, Megatron's own communicator has it freed in flight."""
    own = {"model": {"backend": "torch"}, "mtp": {"num_steps": 0}, "train": {"global_batch_size": 4}}
    document = merged(job(layers=(ATTENTION,) * 3, moe=False), PACKED, own)
    layout = parallel("Et|t|t|L", 2)
    assert_same_training(train(document, layout, steps=1), train(document, steps=1))
    if MEGATRON < (0, 18):
        with pytest.raises(RankError, match="freed while it was being sent"):
            train(document, layout, steps=1, prepare=send_the_output_itself)
