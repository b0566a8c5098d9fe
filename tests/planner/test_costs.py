"""Estimates and stages' costs, against real modules and figures worked out here."""

from dataclasses import replace

import pytest
import torch

from benchmarks.fast_397b import modelled_steps
from harness.plans import ON_H100, weightless
from harness.ranks import on_ranks
from harness.scenarios import make_run, merged, parallel, start_trainer
from mcore_qwen35 import Layout
from mcore_qwen35.model.architecture.shapes import MIXERS, mixing_flops, projection_flops, weight_flops
from mcore_qwen35.planner.costs.estimates import estimate
from mcore_qwen35.planner.costs.parts import Cost, Rates
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import UNCOUNTED
from mcore_qwen35.trainer.config.cluster_section import Device

THE_397B = {"model": {"path": "qwen3.5-397b-a17b"}}
# Only FLOPs take time on it.
FLOPS_ALONE = Device(
    memory_gib=1e9, tflops=1, memory_gb_per_second=1e9, link_gb_per_second=1e9, network_gb_per_second=1e9
)


def test_the_397bs_projection_weighs_3_8_layers():
    model = make_run(THE_397B).architecture
    blocks = [*(MIXERS[kind] for kind in model.layer_types), *["mlp"] * 60]
    layer = sum(weight_flops(model, block) + mixing_flops(model, block, 4096) for block in blocks) / 60
    assert projection_flops(model) / layer == pytest.approx(3.8, abs=0.05)


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, {"lm_loss": (3, 0), "both_losses": (6, 0), "mtp_loss": (0, 3)}),
        ({"mtp": {"num_steps": 3, "loss": "kl"}}, {"lm_loss": (3, 0), "both_losses": (15, 0), "mtp_loss": (0, 12)}),
        ({"mtp": {"detach": True}}, {"lm_loss": (3, 0), "both_losses": (5, 0), "mtp_loss": (0, 2)}),
        # The head of a frozen model is distilled by default, which adds the teacher's GEMM.
        ({"train": {"trainable": "mtp"}}, {"lm_loss": (1, 0), "both_losses": (4, 0), "mtp_loss": (0, 3)}),
        (
            {"train": {"trainable": "mtp"}, "mtp": {"loss": "cross_entropy"}},
            {"lm_loss": (1, 0), "both_losses": (3, 0), "mtp_loss": (0, 2)},
        ),
    ],
    ids=str,
)
def test_losses_cost_their_matrix_products_in_the_pass_that_runs_them(options, products):
    run = make_run(THE_397B, options)
    parts = estimate(Workload.of(run, Rows(supervised=0.5)), run.sizes, FLOPS_ALONE).parts
    one = 2 * 4096 * 248320 * 2048 / 0.65e12
    assert {part: tuple(round(seconds / one, 2) for seconds in parts[part][:2]) for part in products} == products


def priced(tmp_path, layout, loss_stage="last", pp=None, **sections):
    """With costs whose sums can be read off: a layer is 1 s forward and 2 s backward, and keeps 1e6 bytes."""
    run = make_run(weightless(tmp_path), parallel(layout, pp), {"data": {"seq_length": 8}}, sections)
    mixer, others = Cost(0.25, 0.5, 4e5, 0), {"mlp": Cost(0.75, 1.5, 6e5, 5e4), "embedding": Cost(0, 0, 0, 0)}
    losses = {"lm_loss": Cost(100, 0, 0, 0), "both_losses": Cost(300, 0, 0, 0), "mtp_loss": Cost(0, 200, 0, 0)}
    parts = {"gdn": mixer, "attention": mixer, "mtp": Cost(10, 20, 0, 0), **others, **losses}
    costs = replace(ON_H100(run), parts=parts, rates=Rates(1 / (8 * 32 * 4), 0, 0, 0, 0), launch_seconds=0)
    return Planner(run, costs).predict(Layout.parse(layout, pp), loss_stage)


def test_a_stage_costs_what_placement_gives_it(tmp_path):
    def seconds(*arguments, **options):
        return [tuple(stage[:4]) for stage in priced(tmp_path, "Et|ttt|m|L", *arguments, **options).stages]

    assert seconds(mtp={"num_steps": 2}) == [(1, 2, 1, 0), (3, 6, 1, 1), (10, 20, 3, 1), (300, 0, 0, 3)]
    assert seconds("mtp") == [(1, 2, 1, 0), (3, 6, 1, 1), (10, 220, 1, 1), (100, 0, 0, 1)]
    assert seconds("mtp", train={"trainable": "mtp"}) == [(1, 0, 1, 0), (3, 0, 1, 0), (10, 220, 1, 0), (100, 0, 0, 0)]
    full = {"recompute_granularity": "full"}
    assert [stage[1] for stage in seconds(megatron=full)] == [3, 9, 30, 0]
    assert [stage[1] for stage in seconds(megatron=full | {"recompute_method": "block"})] == [3, 7, 30, 0]
    selective = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    assert [stage[1] for stage in seconds(megatron=selective)] == [2.75, 8.25, 20.75, 0]


def test_a_rank_keeps_the_activations_of_each_micro_batch_in_flight(tmp_path):
    def counted(rank):
        return rank.activations - rank.memory_bytes * UNCOUNTED / (1 + UNCOUNTED)

    def in_layers(*arguments, **options):
        return [round(counted(rank) / 1e6, 1) for rank in priced(tmp_path, *arguments, **options).ranks][:2]

    assert in_layers("Et|ttt|m|L") == [pytest.approx(4.05, abs=0.06), pytest.approx(9.05, abs=0.06)]
    assert in_layers("Et|ttt|m|L", train={"global_batch_size": 2})[1] == pytest.approx(6.05, abs=0.06)
    assert in_layers("Et|ttt|m|L", megatron={"recompute_granularity": "full"}) == [1.1, 1.1]
    # Rank 0 runs five forward passes before its first backward pass, and later holds four of its first chunk's.
    assert in_layers("Etttt||m|L", pp=2)[0] == pytest.approx(16.05, abs=0.06)


def _allocated_state(document):
    trainer, data = start_trainer(document)
    trainer.step(data.train)
    held = [parameter for stage in trainer.stages for parameter in stage.parameters()]
    adams = [part.optimizer for part in trainer.optimizer.chained_optimizers if part.optimizer]
    owned = [tensor for adam in adams for master, state in adam.state.items() for tensor in (master, *state.values())]
    storages = {parameter.untyped_storage().data_ptr() for parameter in held}
    return (
        sum(parameter.nbytes for parameter in held),
        sum(parameter.main_grad.nbytes for parameter in held if parameter.requires_grad),
        sum(
            x.nbytes for x in owned if torch.is_tensor(x) and x.dim() and x.untyped_storage().data_ptr() not in storages
        ),
    )


@pytest.mark.parametrize(
    ("tied", "sizes", "options"),
    [
        (False, {"layout": "Ett|ttm|L"}, {"mtp": {"loss_stage": "mtp"}}),
        (
            True,
            {"layout": "Ett|tt|m|L", "pp": 2},
            {"model": {"dtype": "bfloat16"}, "ddp": {"grad_reduce_in_fp32": "no"}},
        ),
        (False, {"tp": 2, "ep": 2, "world": 4}, {"model": {"dtype": "bfloat16"}}),
        (False, {"tp": 2, "etp": 2}, {"train": {"trainable": "lora"}}),
        (True, {"world": 2}, {"train": {"trainable": "mtp"}, "optimizer": {"use_distributed_optimizer": False}}),
    ],
    ids=str,
)
def test_state_is_what_megatron_allocates(base, tied, sizes, options):
    document = merged(base(tied=tied), parallel(**sizes), options, {"train": {"global_batch_size": 2}})
    run = make_run(document)
    predicted = Planner(run, ON_H100(run)).predict(run.placement.layout, run.placement.mtp_loss_stage)
    found, each = on_ranks(run.sizes.world, _allocated_state, document), run.sizes.world // run.sizes.pp
    for number, rank in enumerate(predicted.ranks):
        weights, gradients, optimizer = zip(*found[number * each :][:each], strict=True)
        assert (rank.weights, rank.gradients) == (weights[0], gradients[0])
        assert rank.optimizer == pytest.approx(sum(optimizer) / each, abs=1)


def test_the_fast_config_is_modelled_as_faster_than_each_job_beside_it_that_fits():
    fast, *others = modelled_steps().values()
    fitting = [other for other in others if other.memory_bytes < 0.9 * 79 * 2**30]
    assert len(fitting) > 2 and fast.step_seconds < min(other.step_seconds for other in fitting)
