"""`auto` in `train`, and the measured timeline."""

import json
import re
from importlib.metadata import version

import pytest
import yaml
from packaging.version import Version

from harness.commands import command, into, read_metrics
from harness.scenarios import merged, parallel

AUTO = merged(parallel("auto", 2), {"mtp": {"loss_stage": "auto"}, "data": {"valid": None}})


def measure_briefly():
    from mcore_qwen35.planner.profiling import profile

    profile._ROUNDS, profile._REDUCED_BYTES = (1, 1), 2**12


def slow(part):
    """That part takes 1,000 s on rank 1 alone, so the ranks agree only if they pool what they measure."""
    import os

    from mcore_qwen35.planner.profiling.probe import Probe

    measure_briefly()

    def seconds(probe):
        plan = probe.stage.plan
        is_slow = {"mtp": plan.has_mtp, "losses": plan.projects}[part] and os.environ["RANK"] == "1"
        return (1000.0 * (plan.has_loss + plan.has_mtp_loss + plan.has_mtp), 0.0) if is_slow else usual(probe)

    usual, Probe.seconds = Probe.seconds, seconds


def with_slow_losses():
    slow("losses")


def with_slow_head():
    slow("mtp")


def chosen(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    return config["parallel"]["pipeline_model_parallel_layout"], config["mtp"]["loss_stage"]


def test_auto_follows_what_was_measured_keeps_it_at_resume_and_trains_like_one_rank(base, one_rank, tmp_path):
    first = command("train", base(), AUTO, into(tmp_path), {"train": {"train_iters": 1}}, prepare=with_slow_losses)
    layout, loss_stage = chosen(tmp_path) if first.succeeded() else None
    assert layout.endswith("m|L") and loss_stage == "mtp"
    assert f'layout: auto chose "{layout}"' in first.err and "mtp.loss_stage: auto chose mtp" in first.err
    assert "measured on" in first.err

    second = command("train", base(), AUTO, into(tmp_path), {"train": {"train_iters": 2}}, prepare=with_slow_head)
    assert f'auto keeps "{layout}"' in second.succeeded().err and "Measuring" not in second.err
    assert chosen(tmp_path) == (layout, "mtp") and "Changed at resume: parallel" not in second.err
    assert f'auto keeps "{layout}"' in command("check", base(), AUTO, into(tmp_path)).succeeded().err

    third = command("train", base(), AUTO, parallel("auto", 3), into(tmp_path), prepare=with_slow_head).succeeded()
    assert "has changed, so auto chooses again" in third.err
    assert [stage for stage in chosen(tmp_path)[0].split("|") if "m" in stage] in (["m"], ["mL"])
    for name in ("lm_loss", "mtp_loss", "grad_norm"):
        expected = [row[name] for row in one_rank(base()).metrics]
        assert [row[name] for row in read_metrics(tmp_path)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.versions
def test_auto_measures_under_tensor_and_expert_parallelism_and_saves_the_costs(base, tmp_path):
    document = merged(
        base(),
        parallel("Ettttm|L", tp=2, ep=2),
        {"mtp": {"loss_stage": "auto"}, "data": {"packing": True, "valid": None}, "train": {"train_iters": 1}},
        into(tmp_path),
    )
    assert "mtp.loss_stage: auto chose" in command("train", document, prepare=measure_briefly).succeeded().err
    work = json.loads((tmp_path / "costs.json").read_text())["work"]
    assert (work["tp"], work["ep"]) == (2, 2) and 0.2 < work["rows"]["supervised"] < 0.7
    planned = command("plan", document, arguments=["--json", "--no-search", "--costs", tmp_path / "costs.json"])
    planned = json.loads(planned.succeeded().out)
    assert (planned["costs"]["source"], planned["loss_stage"]) == ("measured", chosen(tmp_path)[1])


def test_auto_measures_nothing_where_there_is_no_choice(base, tmp_path):
    result = command("train", base(), AUTO, parallel("auto"), into(tmp_path), {"train": {"train_iters": 1}})
    assert 'auto chose "Et*4mL", since pipeline_model_parallel_size is 1' in result.succeeded().err
    assert "Measuring" not in result.err and "slowest" not in result.out


def test_auto_fits_the_device_that_it_measures_and_a_limit_set_at_resume(base, tmp_path):
    """With a setting of the pipeline's, which nothing measures."""
    transfers = {"overlap_p2p_comm": True, "overlap_p2p_comm_warmup_flush": True}
    named = {"cluster": {"device": {"memory_gib": 1e-4, "tflops": 1}}, "megatron": transfers}
    document = merged(base(), AUTO, parallel("Auto", 2), named, into(tmp_path))
    result = command("train", document, {"train": {"train_iters": 1}}, prepare=measure_briefly).succeeded()
    assert "no account of megatron.overlap_p2p_comm_warmup_flush" in result.err
    limited = {"cluster": {"memory_limit_gib": 1e-4}}
    command("train", document, limited, prepare=measure_briefly).assert_refused("above the limit")
    assert len(read_metrics(tmp_path)) == 1


def test_auto_is_refused_before_measuring_where_megatron_might_refuse_its_choice(base, tmp_path):
    if Version(version("megatron-core")) >= Version("0.17"):
        pytest.skip("it takes any number of layers")
    options = {"megatron": {"recompute_granularity": "full", "recompute_num_layers": 2}}
    (result := command("train", base(), AUTO, options, into(tmp_path))).assert_refused("with the layout auto")
    assert "Measuring" not in result.err


def with_a_slow_second_stage():
    import time

    from mcore_qwen35.pipeline.chunk import ModelChunk

    def forward(stage, *arguments, **named):
        time.sleep(0.25 * (stage.plan.index == 1))
        return usual(stage, *arguments, **named)

    usual, ModelChunk.forward = ModelChunk.forward, forward


@pytest.mark.versions
def test_trace_holds_every_pass_and_the_slowest_stage_is_named(base, tmp_path):
    options = {"train": {"train_iters": 1, "global_batch_size": 2}, "data": {"valid": None}}
    document = merged(base(moe=False), parallel("Et|ttt|m|L", 2), options, into(tmp_path, trace=True))
    result = command("train", document, prepare=with_a_slow_second_stage).succeeded()
    assert re.search(r"slowest stage was 1 \(layers 1-3, final norm\).*PP rank 1 was the busiest", result.out)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    passes = {
        (event["cat"], event["args"]["stage"], event["args"]["microbatch"]): event
        for event in events
        if event.get("cat") in ("forward", "backward")
    }
    assert len(passes) == 2 * 4 * 2 and all(event["pid"] == stage % 2 for (_, stage, _), event in passes.items())
    assert all(passes["forward", 1, number]["dur"] >= 250_000 for number in (0, 1))
    assert passes["forward", 2, 0]["ts"] > passes["forward", 0, 0]["ts"] + 200_000
