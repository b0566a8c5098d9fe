"""`plan`, from estimates."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from harness.commands import Result, command
from harness.plans import weightless
from harness.processes import run_process
from harness.ranks import on_one_rank
from harness.scenarios import merged, parallel
from mcore_qwen35.cli.main import run_command
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.vision import read_vision, tower_size

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
THE_35B = {"model": {"path": "qwen3.5-35b-a3b"}, "cluster": {"device": "h100"}, "train": {"global_batch_size": 256}}
ON_32 = merged(THE_35B, parallel("Et*13|t*13|t*14|mL", ep=8, world=32))
ACROSS_NODES = merged(THE_35B, parallel("Et*40mL", ep=32, world=32))
THE_397B = yaml.safe_load(next(path for path in CONFIGS if path.stem == "397b-pp16").read_text())


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """In this process, since it needs no torch."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(document, *arguments):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(document))
        status = run_command(["plan", str(tmp_path / "run.yaml"), *map(str, arguments)])
        return Result(status, *capsys.readouterr())

    return run


def report(result):
    return json.loads(result.succeeded().out)


def _megatrons_reading(layout, pp, layers):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    read = PipelineParallelLayerLayout(layout, pp)
    read.validate_layer_layout(layers, 1)
    return read.virtual_pipeline_model_parallel_size


def test_the_397b_at_pp16_vp4_is_planned_without_torch_into_a_layout_that_megatron_reads(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(THE_397B))
    words = ["-X", "importtime", "-m", "mcore_qwen35", "plan", tmp_path / "run.yaml", "--vp", "4", "--json"]
    done = subprocess.run([sys.executable, *words, "--svg", tmp_path / "a.svg"], capture_output=True, text=True)
    assert done.returncode == 0 and not re.search(r"\| +(torch|megatron|transformers)$", done.stderr, re.MULTILINE)
    found = json.loads(done.stdout)
    assert on_one_rank(_megatrons_reading, found["layout"], 16, 60) == 4
    assert found["step_seconds"] < found["even"]["step_seconds"]
    assert len(found["ranks"]) == 16 and all(0 < rank["memory_bytes"] < 0.9 * 79 * 2**30 for rank in found["ranks"])


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_shipped_config_fits_and_is_within_3_percent_of_the_best_at_its_vp(plan, path):
    document = yaml.safe_load(path.read_text())
    given = report(plan(document, "--json", "--no-search"))
    best = report(plan(document, "--json", "--vp", given["virtual_pipeline_model_parallel_size"]))
    assert given["fits"]
    if document["data"].get("images"):  # it leaves room for the tower, whose time no plan counts
        assert given["ranks"][0]["busy_seconds"] < best["ranks"][0]["busy_seconds"]
    elif path.stem == "397b-pp8":  # It shows the MTP-only stage, and says that another layout is faster.
        assert best["layout"].endswith("|t*5mL") and given["step_seconds"] < given["even"]["step_seconds"]
    else:
        assert given["step_seconds"] <= 1.03 * best["step_seconds"]


def test_state_is_what_check_counts_on_the_stages_that_it_builds(plan):
    document = merged(ON_32, {"mtp": {"loss_stage": "mtp"}}, parallel("Et*20|t*20|m|L", 2, tp=2, ep=8, world=32))
    built, planned = report(command("check", document, arguments=["--json"])), report(plan(document, "--json"))
    state = [
        sum(rank[f"{name}_bytes"] for name in ("weights", "gradients", "optimizer"))
        for rank in planned["given"]["ranks"]
    ]
    assert state == pytest.approx([rank["state_bytes"] for rank in built["ranks"]], abs=4)
    table = 248320 // 2 * 2048 * (2 + 4 + 12 / 8)
    assert [rank["copies_bytes"] for rank in planned["given"]["ranks"]] == [2 * table, 0]


def test_the_text_sets_the_best_beside_the_users_and_ends_with_yaml_that_gives_it(plan):
    text = plan(merged(ON_32, {"megatron": {"recompute_granularity": "full"}})).succeeded().out
    assert "estimates for h100, not measurements" in text and re.search("Best .* Yours .* Even split", text)
    ending = yaml.safe_load(text[text.index("parallel:\n") :])
    again = report(plan(merged(ON_32, {"megatron": {"recompute_granularity": "full"}}, ending), "--json"))
    assert again["step_seconds"] == again["given"]["step_seconds"] < again["even"]["step_seconds"]


def test_it_says_whether_a_stage_without_decoder_layers_pays(plan):
    """On the 397B, two MTP steps and the losses weigh five layers: a third of a rank's share at PP4, all at PP16."""
    document = {"model": {"path": "qwen3.5-397b-a17b"}, "train": {"global_batch_size": 1024}, "mtp": {"num_steps": 2}}
    for pp, ep, verdict in ((4, 16, "does not pay"), (16, 8, "pays")):
        result = plan(merged(document, parallel(pp=pp, tp=2, ep=ep, world=512), FULL), "--vp", 1).succeeded()
        assert f"A stage for MTP without decoder layers {verdict}" in result.out
        assert "the estimates are for h100" in result.err


def test_where_the_projection_outweighs_all_else_its_two_losses_get_a_stage_each(plan, tmp_path):
    document = merged(weightless(tmp_path, vocab_size=2**16), parallel(pp=2), {"data": {"seq_length": 128}})
    document["cluster"] = {"device": {"name": "h100", "launch_microseconds": 1e-6}}  # Launches would outweigh it.
    last, own = (report(plan(document, "--json", "--vp", 1, f"mtp.loss_stage={key}")) for key in ("last", "auto"))
    assert (last["loss_stage"], own["loss_stage"], own["layout"]) == ("last", "mtp", "Et*4m|L")
    saved = 1 - own["step_seconds"] / last["step_seconds"]
    assert (
        0 < saved < 0.5 and f'loss_stage: mtp, "Et*4m|L" would take {saved:.1%} less' in plan(document, "--vp", 1).out
    )


def test_a_reader_that_leaves_early_causes_no_traceback():
    words = [sys.executable, "-m", "mcore_qwen35", "plan", CONFIGS[0], "--no-search"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_device_and_a_world_size_are_enough(plan):
    result = plan({"model": THE_35B["model"], "cluster": {"device": "H200", "world_size": 16}}, "--json")
    found = report(result)
    assert "the plan is for 64" in result.err and len(found["sizes"]) == 5
    seconds = [each["step_seconds"] for each in found["sizes"]]
    assert seconds == sorted(seconds) and found["step_seconds"] <= seconds[0]
    second = [f"{key}={value}" for key, value in found["sizes"][1]["overrides"].items()]
    layout = f"parallel.pipeline_model_parallel_layout={found['sizes'][1]['layout']}"
    alone = plan(THE_35B, "--json", "--no-search", "cluster.device=h200", "cluster.world_size=16", layout, *second)
    assert report(alone)["step_seconds"] == seconds[1]


def test_the_sizes_listed_are_the_fastest_of_all_and_the_yaml_gives_the_first(plan):
    document = {"model": {"path": "qwen3.5-27b"}, "cluster": {"device": "h100", "world_size": 32}}
    document |= {"parallel": {"context_parallel_size": 1}, "train": {"micro_batch_size": 1}}
    listed, batch = report(plan(document, "--json")), {"train": {"global_batch_size": 128}}
    each = [
        plan(merged(document, batch, parallel(pp=pp, tp=tp, world=32)), "--json")
        for tp, pp in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16, 32))
    ]
    fastest = sorted(report(result)["step_seconds"] for result in each if result.status == 0)[:5]
    assert [sizes["step_seconds"] for sizes in listed["sizes"]] == pytest.approx(fastest, rel=0.01)
    text = plan(document).succeeded().out
    again = report(plan(merged(document, yaml.safe_load(text[text.index("parallel:\n") :])), "--json", "--no-search"))
    assert again["step_seconds"] == listed["step_seconds"]


LONG = {
    "model": {"path": "qwen3.5-397b-a17b"},
    "cluster": {"device": "h100", "world_size": 128},
    "data": {"seq_length": 32768},
    "train": {"global_batch_size": 128},
}
ON_8 = {"model": THE_35B["model"], "cluster": {"device": "h100", "world_size": 8}, "train": {"global_batch_size": 64}}
FULL = {"megatron": {"recompute_granularity": "full"}}
MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}


@pytest.mark.parametrize(
    ("document", "by_hand"),
    [
        (LONG, parallel("E(t*4|)*15mL", tp=2, cp=4, ep=8, world=128) | FULL),
        (ON_8, parallel(ep=8, world=8) | FULL | {"optimizer": MOMENTS}),
    ],
    ids=["397b-32k", "35b-on-8"],
)
def test_the_job_found_is_as_fast_as_one_found_by_hand_and_its_yaml_is_complete(plan, tmp_path, document, by_hand):
    hand = report(plan(merged(document, by_hand), "--json", "--no-search"))
    found = report(plan(document, "--json", "--yaml", tmp_path / "found.yaml", "optimizer.lr=3e-4"))
    assert hand["fits"] and found["fits"] and found["step_seconds"] <= hand["step_seconds"]
    written = yaml.safe_load((tmp_path / "found.yaml").read_text())
    assert written == found["config"] and float(written["optimizer"]["lr"]) == 3e-4
    again = report(plan(written, "--json", "--no-search"))
    assert again["fits"] and again["step_seconds"] == found["step_seconds"]


def test_a_choice_that_changes_the_arithmetic_is_marked_and_what_the_config_gives_is_kept(plan):
    text = plan(ON_8).succeeded().out
    assert "# This changes the arithmetic: Adam's moments are rounded to bf16.\n  exp_avg_dtype: bf16" in text
    assert yaml.safe_load(text[text.index("\nmodel:\n") :])["cluster"] == ON_8["cluster"]
    fixed = {"optimizer.exp_avg_dtype": "fp32", "train.micro_batch_size": 1, "parallel.tensor_model_parallel_size": 4}
    found = report(plan(ON_8, "--json", *(f"{key}={value}" for key, value in fixed.items())))
    assert found["fits"] and not found["changes_arithmetic"] and found["config"]["optimizer"]["optimizer_cpu_offload"]
    assert not any(fixed.keys() & job["overrides"].keys() for job in found["sizes"])


def test_a_pipeline_that_fits_is_planned_as_it_stands_and_one_that_does_not_gets_settings(plan):
    document = merged(THE_35B, {"cluster": {"device": "h200", "world_size": 64}})
    document["parallel"] = {"pipeline_model_parallel_size": 4}
    found = report(plan(document, "--json"))
    assert not found["sizes"] and found["faster"]["step_seconds"] < found["step_seconds"]
    assert found["faster"]["overrides"]["parallel.expert_model_parallel_size"] > 1
    found = report(plan(ON_32, "--json", "data.seq_length=16384"))
    assert found["fits"] and found["given"] is not None and "megatron.recompute_granularity" in found["overrides"]


def test_a_best_layout_that_only_we_can_train_comes_with_one_for_megatron_lm(plan):
    document = yaml.safe_load(next(path for path in CONFIGS if path.stem == "35b-lora").read_text())
    document = merged(document, {"mtp": {"num_steps": 3}})
    found = report(plan(document, "--json"))
    assert found["pipeline_model_parallel_size"] == 2 < found["layout"].count("|")
    assert found["layout"].endswith("m|L") and found["portable"]["layout"].endswith("mL")
    assert f'for them, "{found["portable"]["layout"]}", takes' in plan(document).out
    assert report(plan(document, "--json", "--vp", 1))["portable"] is None


@pytest.mark.parametrize(
    "changes", [parallel(pp=4, ep=2, world=8), parallel(), {"cluster": {"world_size": 4}}], ids=str
)
def test_where_nothing_fits_it_says_by_how_much_and_each_remedy_works(plan, changes):
    document = merged(THE_35B, changes, {"model": {"backend": "torch"}})  # which can't shrink the optimizer
    (result := plan(document)).assert_refused("above the limit of 71.1 GiB (90% of a rank's on h100)")
    needed, above = map(float, re.search(r"needs ([\d.]+) GiB.* is ([\d.]+) GiB above", result.err).groups())
    assert needed - above == pytest.approx(71.1, abs=0.11)
    remedies = re.findall(r"^  (.*?)(?: \(.*\))?$", result.err, re.MULTILINE)
    assert remedies and all(report(plan(document, "--json", "--vp", 1, *line.split()))["fits"] for line in remedies)


def test_the_job_offered_on_more_gpus_is_the_one_that_a_search_there_finds(plan):
    document = merged(THE_35B, {"cluster": {"world_size": 4}, "model": {"backend": "torch"}})
    world, seconds = re.search(r"^  cluster.world_size=(\d+) .* ([\d.]+) s a step", plan(document).err, re.M).groups()
    searched = report(plan(document, "--json", f"cluster.world_size={world}"))
    assert float(seconds) == pytest.approx(searched["step_seconds"], rel=0.02)


def test_it_leads_with_the_job_and_what_the_whole_run_takes(plan):
    document = merged(ON_32, FULL, {"train": {"train_iters": 900}, "data": {"seq_length": 4096}})
    found = report(plan(document, "--json"))
    seconds = found["step_seconds"]
    assert found["tokens_per_second"] == pytest.approx(256 * 4096 / seconds)
    assert (found["hours"], found["gpu_hours"]) == pytest.approx((seconds / 4, 8 * seconds))
    # NVIDIA's 280.97 TFLOP/s, at 20.966 s for 1,024 sequences on 16 GPUs, is 22.47 GFLOP a token.
    assert found["mfu"] == pytest.approx(22.47e9 * found["tokens_per_second"] / (32 * 989e12), rel=0.01)
    first, step, run = plan(document).succeeded().out.splitlines()[:3]
    assert first.startswith("Recommended:") and found["layout"] in first
    assert f"{found['tokens_per_second']:,.0f} tokens/s" in step and "900 steps take" in run
    ramped = report(plan(document, "--json", "train.rampup_batch_size=[128,128,1000000]"))
    assert ramped["hours"] == pytest.approx(900 * 128 * 4096 / ramped["tokens_per_second"] / 3600)
    by_epochs = merged(ON_32, FULL, {"train": {"epochs": 1}})
    assert report(plan(by_epochs, "--json"))["hours"] is None and "A billion tokens take" in plan(by_epochs).out


def test_uneven_routing_is_the_default_and_a_runs_own_load_replaces_it(plan):
    def planned(*overrides):
        found = report(plan(ON_32, "--json", "--no-search", "data.seq_length=4096", *overrides))
        return found["step_seconds"], found["ranks"][0]["activations_bytes"]

    even, default, worse = planned("cluster.expert_imbalance=1"), planned(), planned("cluster.expert_imbalance=2")
    assert even[0] < default[0] < worse[0]
    routed = 13 * 4 * 4096 * 8  # layers, micro-batches in flight, tokens, and experts for each
    assert default[1] - even[1] == pytest.approx(0.5 * routed * 2 * (2048 + 3 * 512), rel=0.06)
    assert planned("megatron.moe_router_force_load_balancing=true") == even


def test_the_fewest_gpus_fit_and_fewer_do_not(plan):
    document = merged(THE_35B, {"model": {"backend": "torch"}, "train": {"global_batch_size": 64}})
    found = report(plan(document, "--json", "--fewest-gpus", "cluster.world_size=32"))
    jobs = {job["world_size"]: job for job in found["by_gpus"]}
    assert list(jobs) == [16, 32] and found["world_size"] == found["fewest_gpus"] == 16
    assert jobs[found["cheapest_gpus"]]["gpu_hours"] == min(job["gpu_hours"] for job in jobs.values())
    assert jobs[found["fastest_gpus"]]["hours"] == min(job["hours"] for job in jobs.values())
    assert report(plan(found["config"], "--json", "--no-search"))["fits"]
    plan(document, "cluster.world_size=8").assert_refused("No TP, PP and EP fit on 8")
    plan(document, "--fewest-gpus", "cluster.world_size=8").assert_refused("No job fits on up to 8 GPUs")


def test_given_figures_replace_a_named_devices(plan):
    def seconds(device):
        return report(plan(merged(ON_32, {"cluster": {"device": device}}), "--json", "--no-search"))["step_seconds"]

    twice = {"tflops": 1978, "memory_gb_per_second": 6700, "link_gb_per_second": 900, "network_gb_per_second": "100"}
    twice["launch_microseconds"] = 12
    assert seconds({"name": "h100", **twice}) == pytest.approx(seconds("h100") / 2)
    assert seconds({"memory_gib": 80, "tflops": 989}) == seconds("h100")


def test_the_picture_has_every_pass_and_keeps_a_users_words_as_text(plan, tmp_path):
    device = {"name": "<script>&\x01é", "memory_gib": 500, "tflops": 100}
    document = merged(ON_32, {"cluster": {"device": device}, "train": {"global_batch_size": 48}})
    plan(document, "--no-search", "--svg", tmp_path / "a.svg").succeeded()
    svg = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert "Simulated" in svg[0].text and "<script>&\ufffdé" in svg[0].text
    passes = [path.get("d").count("z") for path in svg.iterfind("{*}path[{*}title]")]
    assert passes == [6] * (2 * 4 * 2)  # micro-batches; for yours and the even split, each stage and direction


def test_what_is_not_modelled_is_said(plan, shared_data):
    settings = {"fp4": "e2m1", "moe_aux_loss_coeff": 0.1, "recompute_granularity": "selective"}
    result = plan(merged(ON_32, {"megatron": settings}), "--json", "--no-search")
    assert report(result)["warnings"] == result.err.splitlines()
    assert "megatron.fp4." in result.err and "core_attn" in result.err and "aux_loss" not in result.err
    path = shared_data / "configs" / "Qwen3.5-397B-A17B.json"
    config = json.loads(path.read_text())
    assert tower_size(read_vision(config, read_architecture(config, ""), "")) == 456_010_480
    images = merged(THE_397B, {"model": {"path": str(path), "init": "pretrained"}, "data": {"images": True}})
    assert "vision tower" in plan(images, "--no-search").succeeded().err


def test_a_dflash_drafter_is_weighed_roughly_and_its_state_exactly(plan):
    document = merged(THE_35B, parallel("Et*20|t*20|m|L"), {"train": {"trainable": "dflash"}})
    result, built = plan(document, "--json"), report(command("check", document, arguments=["--json"]))
    assert "DFlash drafter's time and activations are rough" in result.err
    rank = report(result)["given"]["ranks"][2]
    assert rank["memory_bytes"] - rank["activations_bytes"] == built["ranks"][2]["state_bytes"] and rank["busy_seconds"]


def test_check_builds_the_layout_that_estimates_choose_for_auto(plan):
    document = merged(THE_35B, parallel("auto", 4, ep=8, world=32), {"mtp": {"loss_stage": "auto"}})
    result = command("check", document, arguments=["--json"])
    assert report(result)["layout"] == report(plan(document, "--json"))["layout"]
    assert "layout: auto chose" in result.err and "`train` measures" in result.err
    lopsided = parallel("Et*38|t|tm|L", ep=8, world=32)
    command("check", document, lopsided).assert_refused("With either mtp.loss_stage", "would fit")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cluster.device=a100", "one of h100, h200, b200, gb200, or figures"),
        ("cluster.device={tflops:\t3}", "memory_gib is missing"),
        ("cluster.device={name:\th100,tflop:\t3}", "tflop is none of"),
        ("megatron.recompute_num_layers=many", "megatron.recompute_num_layers is 'many'"),
        ("--vp 0", "at least 1"),
        ("--vp 100", "limit is 256 stages"),
        ("--vp 2 train.global_batch_size=16", "at least PP micro-batches"),
        ("--document-length 30 data.packing=false", "describes packs"),
        ("--supervised 30", "--supervised is 30.0"),
        ("--save-costs a.json", "Add --profile"),
        ("--svg no/such/a.svg", "a folder that exists"),
        ("--svg CONFIG", "would be lost"),
        ("--yaml CONFIG", "would be lost"),
        ("--costs absent.json", "does not exist"),
        ("--sizes cluster.world_size=7 model.backend=torch", "No TP, PP and EP"),
    ],
)
def test_bad_input_is_named(plan, tmp_path, arguments, words):
    given = [word.replace("\t", " ").replace("CONFIG", str(tmp_path / "run.yaml")) for word in arguments.split(" ")]
    plan(ON_32, *given).assert_refused(words)


def test_the_fast_settings_that_it_offers_give_the_step_that_it_says(plan):
    found = report(plan(ACROSS_NODES, "--json"))
    fast = found["fast_settings"]
    assert fast["overrides"]["megatron.moe_token_dispatcher_type"] == "flex"
    overrides = [f"{key}={json.dumps(value)}" for key, value in fast["overrides"].items()]
    with_them = report(plan(found["config"], "--json", "--no-search", *overrides))
    assert with_them["step_seconds"] == pytest.approx(fast["step_seconds"])
    assert fast["step_seconds"] < 0.9 * found["step_seconds"]


def test_no_fast_setting_is_offered_against_the_config(plan):
    given = {"moe_token_dispatcher_type": "alltoall", "recompute_granularity": "full"}
    assert report(plan(merged(ACROSS_NODES, {"megatron": given}), "--json"))["fast_settings"] is None


LAUNCH_BOUND = merged(ON_32, {"cluster": {"device": "b200"}, "data": {"seq_length": 2048}})


@pytest.mark.parametrize(
    "given",
    [
        {"attention_dropout": 0.1},
        {"moe_router_force_load_balancing": True},
        {"moe_router_load_balancing_type": "seq_aux_loss"},
    ],
    ids=min,
)
def test_graphs_are_not_offered_where_train_would_refuse_them(plan, given):
    assert report(plan(merged(LAUNCH_BOUND, {"megatron": given}), "--json"))["fast_settings"] is None


@pytest.mark.te
def test_the_graphs_that_it_offers_for_packed_data_pass_check(plan, tmp_path):
    """In a new process, where `check` hides flash-linear-attention."""
    found = report(plan(LAUNCH_BOUND, "--json"))
    overrides = found["fast_settings"]["overrides"]
    assert "attn" in overrides["megatron.cuda_graph_modules"]
    words = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    (tmp_path / "planned.yaml").write_text(yaml.safe_dump(found["config"]))
    output, _ = run_process("-m", "mcore_qwen35", "check", tmp_path / "planned.yaml", "--json", *words)
    assert json.loads(output)["backend"] == "transformer_engine"
