"""`check --rehearse`, against figures worked out here and against the virtual GPU with values."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from harness.commands import command
from harness.device import HAS_TE
from harness.ranks import on_ranks
from harness.scenarios import make_run, merged, parallel, start_trainer
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.rehearsal.launch import rehearse
from mcore_qwen35.planner.rehearsal.record import Request
from mcore_qwen35.planner.rehearsal.samples import FullSequences
from mcore_qwen35.trainer.step.flops import step_flops

CONFIGS = Path(__file__).parents[3] / "configs"
COUNTED = ("flops", "bytes_moved", "launches", "host_waits", "bytes_sent")
ROWS = Rows(supervised=0.75, document_length=10)


def rehearsed(*documents, options=""):
    return command("check", *documents, arguments=["--rehearse", "--json", *options.split()], timeout=900)


def test_the_397bs_mtp_only_rank_and_a_decoder_rank():
    document = yaml.safe_load((CONFIGS / "397b-pp8.yaml").read_text())
    result = rehearsed(document, options="--pipeline-ranks 6,7 --imbalance 1").succeeded()
    decoder, head = json.loads(result.out)["ranks"][6:]
    hidden, tokens = 4096, 64 * 4096 // 2  # A TP rank does half of the work of 64 sequences.
    moe = 11 * 3 * hidden * 1024 + hidden * 512
    attention = hidden * (2 * 8192 + 2 * 512) + 8192 * hidden + 4096 * 8192
    gdn = hidden * (2 * 2048 + 2 * 8192 + 2 * 64) + 8192 * hidden + 3 * 8192 * 128
    # A layer's product runs four times with recomputation, and each loss's three times.
    assert decoder["flops"] == pytest.approx(2 * tokens * 4 * (8 * moe + 6 * gdn + 2 * attention), rel=0.001)
    layer = moe + attention + 2 * hidden * hidden
    assert head["flops"] == pytest.approx(2 * tokens * (4 * layer + 6 * hidden * 248320), rel=0.001)
    assert head["bytes_moved"] / 64 < 60e9
    # Each token goes to 10 experts and back, in two forward passes and one backward. An eighth stays on the rank.
    routed = 8 * tokens * 10 * 6 * hidden * 2 * 7 / 8
    assert decoder["bytes_sent"]["EXPERT_MODEL_PARALLEL_GROUP"] == pytest.approx(routed, rel=0.001)
    for rank in (decoder, head):
        kinds = rank["peak_by_kind"]
        assert kinds["weights"] + kinds["gradients"] + kinds["optimizer"] == pytest.approx(
            rank["state_bytes"], rel=0.002
        )
        assert rank["planned_bytes"] == pytest.approx(rank["peak_bytes"], rel=0.05)


@pytest.mark.parametrize(("name", "rank"), [("35b-images", 0), ("35b-dflash", 3), ("397b-256k", 15)])
def test_the_plans_memory_is_within_5_percent(name, rank):
    document = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    short = {"train": {"global_batch_size": 8}}
    found = json.loads(rehearsed(document, short, options=f"--pipeline-ranks {rank}").succeeded().out)["ranks"][rank]
    assert found["planned_bytes"] == pytest.approx(found["peak_bytes"], rel=0.05)


def test_expected_acceptance_takes_no_more_memory_than_the_plan_gives_the_loss():
    document = yaml.safe_load((CONFIGS / "35b-head-only.yaml").read_text())
    found = json.loads(rehearsed(document, options="--pipeline-ranks 3").succeeded().out)["ranks"][3]
    assert found["planned_bytes"] == pytest.approx(found["peak_bytes"], rel=0.05)


@pytest.mark.parametrize(
    "options",
    [{"mtp": {"num_steps": 2, "loss": "tv"}}, {"train": {"trainable": "lora"}}, {"train": {"trainable": "mtp"}}],
    ids=str,
)
def test_the_flops_that_a_run_logs_are_within_2_percent_of_the_count(options):
    model = {"path": "qwen3.5-35b-a3b" if "mtp" in options else "qwen3.5-0.8b", "backend": "torch"}
    sizes = {"model": model, "data": {"seq_length": 4096}, "train": {"global_batch_size": 1}}
    run = make_run(sizes, options)
    (record,) = rehearse(Request(run, (0,), rows := Rows(supervised=0.75, document_length=1024)))
    batch = FullSequences(run, rows).batch([0])
    targets = [
        int((batch.labels.reshape(4, -1)[:, step + 1 :] != -100).sum()) for step in range(1 + run.drafter.num_steps)
    ]
    assert step_flops(run.description, 1, 4096, 1024, targets) == pytest.approx(
        sum(record.counts["flops"].values()), rel=0.02
    )


def _counted_with_values(document):
    from mcore_qwen35.planner.rehearsal.routing import force_routing
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY
    from mcore_qwen35.trainer.gpu.warm_up import warm_up

    trainer, _ = start_trainer(document)
    samples = FullSequences(trainer.run, ROWS)
    force_routing(8, trainer.run.sizes.ep)
    warm_up(trainer, samples)
    for _ in range(2):
        COUNTS.clear()
        trainer.step(samples)
    return {name: dict(getattr(COUNTS, name)) for name in COUNTED}, MEMORY.peak


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("triton"), reason="a rehearsal counts our Triton loss, which can't run here")
@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        pytest.param(parallel("Ett|ttmL", tp=2, ep=2), 10, marks=pytest.mark.versions),
        (parallel("Ett|tt|m|L", pp=2), 16),
    ],
    ids=["tp-ep", "interleaved"],
)
def test_hollow_counts_are_those_of_the_virtual_gpu_with_values(base, sizes, batch):
    options = {"model": {"backend": "auto"}, "data": {"packing": True}, "train": {"global_batch_size": batch}}
    # A step that clips launches more, and hollow gradients have no norm.
    document = merged(base(), sizes, options, {"optimizer": {"clip_grad": 1e9}})
    request = Request(run := make_run(document), (0, 1), ROWS)
    assert request.steps[-1] < batch
    with_values = on_ranks(run.sizes.world, _counted_with_values, document, timeout=600)
    for record, (counts, peak) in zip(rehearse(request), with_values[:: run.sizes.world // 2], strict=True):
        assert record.backend == ("transformer_engine" if HAS_TE else "torch")
        assert {name: record.counts[name] for name in COUNTED} == counts
        assert record.peak_bytes == pytest.approx(peak, rel=0.02)


def test_a_job_that_does_not_fit_names_its_rank_and_a_mend_that_works():
    document = merged(
        {"model": {"path": "qwen3.5-35b-a3b"}, "train": {"global_batch_size": 32}, "data": {"seq_length": 8192}},
        parallel("E" + "tt|" * 20 + "mL", ep=8, world=168),
        {"cluster": {"memory_limit_gib": 15}},
    )
    even, uneven = (rehearsed(document, options=f"--pipeline-ranks 3 {load}") for load in ("--imbalance 1", ""))
    uneven.assert_refused("Pipeline rank 3 peaks at", "above the limit of 15.0 GiB", "the cheapest first")
    before, after = (json.loads(result.out)["ranks"][3] for result in (even, uneven))
    routed = 2 * 4 * 8192 * 8  # two layers, four micro-batches, eight experts for each token
    assert after["flops"] - before["flops"] == pytest.approx(0.5 * routed * 3 * 2 * 3 * 2048 * 512, rel=0.001)
    assert after["planned_bytes"] == pytest.approx(after["peak_bytes"], rel=0.05)
    assert after["peak_bytes"] - before["peak_bytes"] > 0.5 * routed * 2 * (2048 + 3 * 512)
    mend = shlex.split(re.search(r"^  (.*) \(", uneven.err, re.MULTILINE)[1])
    arguments = ["--rehearse", "--pipeline-ranks", "0,3", "--imbalance", 1.5, *mend]
    assert "every send has its receive" in command("check", document, arguments=arguments).succeeded().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--imbalance 2", "Add --rehearse"),
        ("--rehearse --imbalance 0.5", "at least 1 and at most 2"),
        ("--rehearse --imbalance nan", "at least 1 and at most 2"),
        ("--rehearse --imbalance 2 parallel.expert_model_parallel_size=1", "this job has none"),
        ("optimizer.exp_avg_dtype=bf16 model.backend=auto", "needs optimizer.use_precision_aware_optimizer"),
        ("--rehearse --pipeline-ranks 2", "they are 0 to 1"),
        ("--rehearse --pipeline-ranks last", "such as 0,7"),
        ("--rehearse --supervised 0", "--supervised is 0.0"),
    ],
)
def test_bad_options_are_named(base, options, words):
    command("check", base(), parallel(pp=2, ep=2), arguments=options.split()).assert_refused(words)


def test_a_verdict_on_some_ranks_warns_of_the_others():
    document = {"model": {"path": "qwen3.5-0.8b"}, "data": {"seq_length": 256}, "train": {"global_batch_size": 3}}
    result = rehearsed(
        document, parallel("Et*23|t|mL"), {"cluster": {"memory_limit_gib": 4}}, options="--pipeline-ranks 1"
    ).succeeded()
    assert "The ranks that were rehearsed fit" in result.err and "these others don't: 0, 2." in result.err
    assert json.loads(result.out)["memory_limit_bytes"] == 4 * 2**30
