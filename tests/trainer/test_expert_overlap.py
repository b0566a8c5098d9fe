"""`overlap_moe_expert_parallel_comm` and `delay_wgrad_compute` train as one rank does without them."""

import gc

import pytest
import torch

from harness import host
from harness.commands import command, into, read_metrics
from harness.compare import assert_close, assert_same_training
from harness.device import HAS_TE, MEGATRON
from harness.drafters import DFLASH
from harness.pictures import pictured_rows, write_seeing_model
from harness.ranks import RankError, on_ranks
from harness.scenarios import merged, parallel, start_trainer, train
from harness.tiny import ATTENTION, GDN, write_rows

FIELDS = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": HAS_TE}
OVERLAP = {"megatron": FIELDS}
needs_19 = pytest.mark.skipif(MEGATRON < (0, 19), reason="older releases overlap only their GPTModel")
needs_21 = pytest.mark.skipif(MEGATRON < (0, 21), reason="megatron-core recomputes under the overlap from 0.21")
on_cpu, with_te, with_each_te = [pytest.mark.versions], [pytest.mark.te], [pytest.mark.te, pytest.mark.versions]
TWO_STEPS, FULL = {"mtp": {"num_steps": 2}}, {"megatron": {"recompute_granularity": "full"}}
GATHER = {"ddp": {"overlap_param_gather": True}}


@pytest.fixture(scope="module")
def short(base):
    own = {"model": {"backend": "auto"}, "data": {"valid": None, "packing": True}, "train": {"global_batch_size": 8}}
    return lambda **model: merged(base(layers=(GDN, ATTENTION), **model), own)


def interleaved(layout, **sizes):
    return parallel(layout, pp=2, ep=2, **sizes)


@needs_19
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param(parallel(ep=2), {"mtp": {"num_steps": 3, "loss": "kl"}}, marks=on_cpu, id="no pipeline"),
        pytest.param(interleaved("E|tt|m|L") | FULL, TWO_STEPS, marks=[*on_cpu, needs_21], id="recomputed"),
        pytest.param(
            interleaved("Et|t|m|L") | {"megatron": {"overlap_p2p_comm": True}},
            {"mtp": {"num_steps": 2, "loss_stage": "mtp", "detach": True}},
            marks=on_cpu,
            id="detached",
        ),
        pytest.param(interleaved("Et||tm|L", cp=2), {"train": {"trainable": "mtp"}}, marks=on_cpu, id="head only"),
        pytest.param(interleaved("Et|t|m|L"), DFLASH, marks=on_cpu, id="DFlash"),
        pytest.param(interleaved("Et|t||L"), {"mtp": {"num_steps": 0}}, marks=on_cpu, id="no head"),
        pytest.param(interleaved("E|t|t|mL", tp=2) | GATHER, TWO_STEPS, marks=with_each_te, id="delayed, TP2"),
        pytest.param(parallel(ep=2), {"train": {"trainable": "lora"}}, marks=with_te, id="delayed, LoRA"),
        pytest.param(
            parallel(ep=2) | {"megatron": {"gradient_accumulation_fusion": False}},
            TWO_STEPS,
            marks=with_te,
            id="delayed, unfused",
        ),
    ],
)
def test_it_trains_as_one_rank(short, one_rank, sizes, options):
    assert_same_training(train(short(), OVERLAP, sizes, options), one_rank(short(), options))


@needs_19
@pytest.mark.versions
def test_a_tied_table_serves_three_nodes_of_one_stage(short, one_rank):
    outcome = train(short(tied=True), OVERLAP, TWO_STEPS, GATHER, parallel(ep=2))
    assert_same_training(outcome, one_rank(short(tied=True), TWO_STEPS))


@needs_19
@pytest.mark.versions
def test_images_reach_a_head_on_another_stage(short, one_rank, tmp_path):
    model = write_seeing_model(tmp_path / "model", layers=(GDN, ATTENTION))
    rows = write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path))
    own = {"model": {"path": str(model)}, "data": {"train": str(rows)}, "train": {"trainable": {"vision": "full"}}}
    document = merged(short(), own, TWO_STEPS)
    assert_same_training(train(document, OVERLAP, interleaved("Et|t|m|L"), steps=2), one_rank(document, steps=2))


def _order_and_garbage(document):
    """Returns the names of the nodes in the order in which they ran, and the tensors that only a collection frees."""
    from megatron.core.pipeline_parallel.utils import ScheduleNode

    trainer, data = start_trainer(document)
    trainer.step(data.train)
    names, usual = [], ScheduleNode.stream_acquire_context
    ScheduleNode.stream_acquire_context = lambda node, name: names.append(name) or usual(node, name)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    trainer.step(data.train)
    gc.collect()
    return names, sum(isinstance(each, torch.Tensor) for each in gc.garbage)


@needs_19
@pytest.mark.versions
def test_each_exchange_of_the_head_runs_beside_the_other_micro_batchs_arithmetic_and_no_tensor_lingers(short):
    document = merged(short(), OVERLAP, TWO_STEPS, parallel(ep=2), {"train": {"global_batch_size": 4}})
    names, garbage = on_ranks(2, _order_and_garbage, document)[0]
    pair = (
        "moe_combine backward, pre_dispatch_computation forward, mlp backward, moe_dispatch forward, "
        "moe_dispatch backward, mlp forward, moe_combine forward, pre_dispatch_computation backward"
    )
    assert ", ".join(names).count(pair) == 2 + 2  # the layers and the draft steps, of the one pair of micro-batches
    assert garbage == 0


def _gradients_in_a_host(folder, fields, ddp):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.pipeline_parallel import get_forward_backward_func

    host.start_megatron(ep=2)
    bridge, (chunk,) = host.loaded(folder, mtp_num_layers=2, **fields)
    model = DistributedDataParallel(bridge.config, DistributedDataParallelConfig(**ddp), chunk)
    rows = torch.randint(50, (3, 1, 13), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))

    def forward_step(batches, model, return_schedule_plan=False):
        row, forward = host.own_slice(next(batches)), model.build_schedule_plan if return_schedule_plan else model
        return forward(row[:, :-1], None, None, labels=row[:, 1:]), lambda losses: (losses.square().mean(), {})

    sizes = {"num_microbatches": 3, "seq_length": 12, "micro_batch_size": 1}
    get_forward_backward_func()(forward_step_func=forward_step, data_iterator=iter(rows), model=model, **sizes)
    return host.gradients_of(bridge, [chunk])


@needs_19
@pytest.mark.te
def test_a_host_gets_it_through_build_schedule_plan_and_is_told_what_its_ddp_lacks(model_folder):
    folder = model_folder(layers=(GDN, ATTENTION))
    ours = on_ranks(2, _gradients_in_a_host, folder, FIELDS, {"delay_wgrad_compute": True})[0]
    assert_close(ours, on_ranks(2, _gradients_in_a_host, folder, {}, {})[0])
    with pytest.raises(RankError, match="Pass delay_wgrad_compute=True to its DistributedDataParallelConfig"):
        on_ranks(2, _gradients_in_a_host, folder, FIELDS, {})


@pytest.mark.parametrize(
    ("sizes", "words"), [(parallel(), "no all-to-all to hide"), (parallel(pp=2, ep=2), "needs an interleaved layout")]
)
def test_where_it_cannot_work_the_reason_is_given(short, sizes, words):
    command("check", short(), OVERLAP, sizes).assert_refused(words)


@needs_19
@pytest.mark.te
def test_the_command_warms_up_without_a_trace_and_names_the_busiest_rank(short, one_rank, tmp_path):
    own = {"train": {"train_iters": 2, "global_batch_size": 4}, "optimizer": {"lr_decay_style": "constant"}}
    result = command("train", short(), OVERLAP, own, interleaved("Et|t|m|L"), into(tmp_path), timeout=600).succeeded()
    assert "In iteration 2, PP rank" in result.out
    for ours, theirs in zip(read_metrics(tmp_path), one_rank(short(), own, steps=2).metrics, strict=True):
        assert (ours["lm_loss"], ours["grad_norm"]) == pytest.approx((theirs["lm_loss"], theirs["grad_norm"]), rel=1e-4)
