"""Measured costs, and the estimates of memory beside them."""

import json

import pytest
import torch

from harness.commands import command
from harness.plans import weightless
from harness.ranks import on_ranks
from harness.scenarios import CPU, make_run, merged, parallel, start_trainer
from harness.tensor_memory import peak_tensor_bytes
from harness.tiny import VOCABULARY, write_rows
from mcore_qwen35.planner.costs.estimates import Estimator
from mcore_qwen35.planner.costs.measurements import measured_costs
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.profiling.memory import counting_bytes
from mcore_qwen35.trainer.config.cluster_section import DEVICES
from tests.planner.profiling.test_auto import measure_briefly

LONG = {"data": {"seq_length": 128, "packing": False}}


def test_bytes_are_counted_while_their_storage_lives():
    earlier = torch.zeros(1000)
    with counting_bytes(CPU) as count:
        view = (earlier.add_(1)[:500] * 2)[:10]
        torch.zeros(300, dtype=torch.float64)
        assert (count.now, count.peak) == (2000, 4400)
        del view
        assert count.now == 0


def _measure(document, rows):
    from mcore_qwen35.planner.profiling.profile import profile

    measure_briefly()
    return profile(make_run(document), rows, CPU)


@pytest.mark.parametrize(
    ("moe", "options"),
    [
        pytest.param(True, {}, marks=pytest.mark.versions),
        (False, {"model": {"dtype": "bfloat16"}, "mtp": {"num_steps": 2, "loss": "kl"}}),
        (False, parallel(tp=2) | {"train": {"trainable": "lora"}, "lora": {"rank": 1}}),
    ],
    ids=str,
)
def test_estimates_of_what_the_torch_backend_keeps_are_within_15_percent_of_the_measured(tmp_path, moe, options):
    """When a kernel keeps other tensors, planner/costs/activations.py must follow."""
    document = merged(weightless(tmp_path, moe=moe), LONG, options)
    measured = on_ranks(make_run(document).sizes.world, _measure, document, Rows())[0]
    estimated = Estimator(measured.work, DEVICES["h100"], on_gpu=False)
    kept = {part: cost.kept for part, cost in measured.parts.items() if part != "embedding"}
    assert {part: estimated.part(part).kept for part in kept} == pytest.approx(kept, rel=0.15)


def _measure_and_train(document):
    measured = _measure(document, Rows())
    trainer, data = start_trainer(document)
    trainer.step(data.train)
    return measured, peak_tensor_bytes(lambda: trainer.step(data.train))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [({"layout": "Ettt|tmL"}, {}), ({"layout": "Et|tt|tm|L", "pp": 2}, {"mtp": {"loss_stage": "mtp"}})],
    ids=str,
)
def test_predicted_memory_is_within_a_tenth_of_what_the_allocator_hands_out(tmp_path, sizes, options):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [at % VOCABULARY for at in range(128)]}])
    data = {"data": {"train": str(rows)}, "train": {"global_batch_size": 4}, "output": {"dir": str(tmp_path)}}
    document = merged(weightless(tmp_path, moe=False), LONG, parallel(**sizes), data, options)
    (measured, _), run = (found := on_ranks(2, _measure_and_train, document))[0], make_run(document)
    assert found[1][0] == measured
    planner = Planner(run, measured_costs(measured, Workload.of(run, Rows()), run.sizes, None))
    predicted = planner.predict(run.placement.layout, run.placement.mtp_loss_stage)
    assert [rank.memory_bytes for rank in predicted.ranks] == pytest.approx([peak for _, peak in found], rel=0.1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    document = merged(weightless(folder), LONG, parallel(pp=2))
    arguments = ["--json", "--profile", "--save-costs", folder / "costs.json"]

    result = command("plan", document, arguments=arguments, prepare=on_one_core).succeeded()
    return document, folder / "costs.json", json.loads(result.out)


def on_one_core():
    """So that the command measures in its own process."""
    from mcore_qwen35.planner.profiling import place

    measure_briefly()
    place.local_ranks = lambda sizes, world: 1


def test_saved_costs_give_the_same_plan_however_the_file_was_saved_since(saved, tmp_path):
    document, path, planned = saved
    assert planned["costs"]["source"] == "measured" and "taken to be free" in planned["warnings"][0]
    (tmp_path / "a.json").write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    again = command("plan", document, arguments=["--json", "--costs", tmp_path / "a.json"])
    assert json.loads(again.succeeded().out) == planned


def test_saved_costs_are_scaled_to_other_sizes_only_with_a_device_and_never_to_another_model(saved):
    document, path, planned = saved
    arguments, larger = ["--json", "--costs", path], {"train": {"micro_batch_size": 2}}
    command("plan", document, larger, arguments=arguments).assert_refused("micro_batch 1", "cluster.device")
    device = {"cluster": {"device": "h100"}}
    costs = json.loads(command("plan", document, larger, device, arguments=arguments).succeeded().out)["costs"]
    assert costs["source"] == "scaled"
    assert costs["parts"]["gdn"]["kept"] == pytest.approx(2 * planned["costs"]["parts"]["gdn"]["kept"])
    other = {"model": {"path": "qwen3.5-35b-a3b"}}
    command("plan", document, other, device, arguments=arguments).assert_refused("model.vocab_size 96", "248320")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda costs: costs.update(format_version=2), "Upgrade"),
        (lambda costs: costs["parts"].pop("mlp"), "no cost for mlp"),
        (lambda costs: costs["parts"]["gdn"].update(backward=-1), "gdn holds a figure that is negative"),
        (lambda costs: costs["parts"]["gdn"].update(kept=float("nan")), "not finite"),
        (lambda costs: costs.clear(), "not a file of measured costs"),
        (lambda costs: costs.update(device="x" * 2**20), "limit of 1 MiB"),
    ],
)
def test_a_bad_file_of_costs_is_named(saved, tmp_path, change, words):
    document, path, _ = saved
    change(costs := json.loads(path.read_text()))
    (tmp_path / "bad.json").write_text(json.dumps(costs))
    command("plan", document, arguments=["--costs", tmp_path / "bad.json"]).assert_refused("bad.json", words)


def test_one_device_measures_for_sizes_that_need_many(tmp_path):
    document = merged(weightless(tmp_path), LONG, parallel(pp=2, tp=2, ep=4))
    result = command("plan", document, arguments=["--json", "--profile"], prepare=on_one_core)
    result.assert_refused("takes 4 ranks", "cluster.device")
    assert "Measuring one layer" not in result.err
    result = command("plan", document, {"cluster": {"device": "h100"}}, arguments=["--profile"], prepare=on_one_core)
    assert "at other sizes, and scaled" in result.succeeded().out


def test_a_model_too_large_to_measure_here_is_refused_before_it_is_built():
    document = {"model": {"path": "qwen3.8-2.4t-a95b"}, "data": {"seq_length": 2**17}}
    command("plan", document, arguments=["--profile"]).assert_refused("plan from estimates")
