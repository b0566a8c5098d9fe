"""`check` on the released models, and on every config that we ship."""

import json
import math
from pathlib import Path

import pytest
import yaml

from harness.commands import command
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, parallel
from harness.tiny import random_tensors, text_config, write_checkpoint

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
BALANCED = "Et*8|(t*9|)*4t*8|t*8|mL"
BACKENDS = [pytest.param("torch", marks=pytest.mark.versions), pytest.param("transformer_engine", marks=pytest.mark.te)]
THE_397B = {"language_model": 396_346_350_336, "mtp": 6_595_568_128}


def report(*documents):
    return json.loads(command("check", *documents, arguments=["--json"]).succeeded().out)


def on_256(layout, pp=8, ep=32):
    return merged(
        {"model": {"path": "qwen3.5-397b-a17b", "init": "random"}, "train": {"global_batch_size": 256}},
        parallel(layout, pp, tp=2, ep=ep, world=256),
    )


def test_the_real_397b_config_counts_each_tensor_once(shared_data):
    found = report(on_256(BALANCED), {"model": {"path": str(shared_data / "configs" / "Qwen3.5-397B-A17B.json")}})
    assert found["parameters"] == THE_397B | {"vision": 456_010_480}
    assert [(rank["first_rank"], rank["last_rank"]) for rank in found["ranks"]] == [
        (32 * n, 32 * n + 31) for n in range(8)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_shipped_config_passes(path, backend):
    document = yaml.safe_load(path.read_text())
    if backend == "torch" and document.get("megatron", {}).get("moe_router_fusion"):
        command("check", document, {"model": {"backend": backend}}).assert_refused("needs model.backend: transformer")
        return
    found = report(document, {"model": {"backend": backend}})
    assert found["backend"] == backend
    if "hidden_states" in document["data"]:  # Of the language model, it holds the embedding and the output projection.
        assert found["parameters"] == THE_397B | {"language_model": 2 * 248320 * 4096, "vision": 0}
    else:
        assert "397b" not in path.stem or found["parameters"] == THE_397B | {"vision": 0}


def test_every_released_config_builds_or_is_refused_with_the_reason(shared_data):
    listed = {"Qwen3.5-0.8B": "Qwen3.5-0.8B.tsv", "Qwen3.5-35B-A3B": "Qwen3.5-35B-A3B.tsv"}
    for path in sorted((shared_data / "configs").glob("*.json")):
        document = merged({"model": {"path": str(path)}}, parallel(pp=2, ep=16 if "-A" in path.stem else 1))
        if "hf_quant_config" in path.name:
            command("check", document).assert_refused("model_type is None")
            continue
        total = sum(report(document)["parameters"].values())
        if path.stem in listed:
            shapes = [
                line.split()[2] for line in (shared_data / "tensors" / listed[path.stem]).read_text().splitlines()[1:]
            ]
            assert total == sum(math.prod(map(int, shape.split(","))) for shape in shapes)


def test_state_on_a_rank_is_weights_gradients_and_a_share_of_adam(tmp_path):
    config = text_config(moe=False)
    count = sum(tensor.numel() for tensor in random_tensors(config).values())
    document = {
        "model": {
            "path": str(write_checkpoint(tmp_path, config, {}) / "config.json"),
            "dtype": "float32",
            "init": "random",
        }
    }
    (rank,) = report(document, parallel(world=4))["ranks"]
    assert (rank["parameters"], rank["state_bytes"]) == (count, count * (4 + 4 + 8 // 4))


def test_model_that_cannot_fit_the_device_is_refused():
    result = command("check", {"model": {"path": "qwen3.5-27b", "init": "random"}, "cluster": {"device": "H100"}})
    result.assert_refused("before any activation", "h100 has 79")


def test_activations_that_would_not_fit_are_a_warning():
    document = merged(on_256(BALANCED), {"cluster": {"device": "h100"}, "data": {"seq_length": 65536}})
    assert "warning: the job may not fit" in command("check", document).succeeded().err
    assert "warning: the job" not in command("check", document, {"data": {"seq_length": 1024}}).succeeded().err


def test_settings_that_need_transformer_engine_are_checked_where_it_is_absent():
    plain = merged({"model": {"path": "qwen3.5-35b-a3b", "init": "random"}}, parallel(ep=8, world=8))
    fast = {
        "megatron": {"fp8": "hybrid", "recompute_granularity": "selective", "recompute_modules": ["moe_act"]},
        "optimizer": {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"},
    }
    result = command("check", plain, fast, arguments=["--json"]).succeeded()
    assert "without megatron.fp8, recomputing moe_act, optimizer." in result.err
    assert "optimizer.use_precision_aware_optimizer" in result.err
    saved = report(plain)["ranks"][0]["state_bytes"] - json.loads(result.out)["ranks"][0]["state_bytes"]
    assert saved == pytest.approx(35.5e9 / 8 * 6, rel=0.01)
    command("check", plain, fast, {"data": {"seq_length": 4100}}).assert_refused("4100 tokens")
    command("check", plain, {"megatron": {"fp8_recipe": "delayed"}}).assert_refused("without megatron.fp8")
    command("check", plain, fast, {"model": {"backend": "torch"}}).assert_refused("needs model.backend")


def test_weights_that_are_at_hand_are_checked_too(tmp_path):
    tensors = random_tensors(text_config())
    del tensors["mtp.fc.weight"]
    command("check", {"model": {"path": str(write_checkpoint(tmp_path, text_config(), tensors))}}).assert_refused(
        "mtp.fc.weight"
    )


def built_on_meta(document):
    """Every stage's checkpoint keys with their global shapes, and the classes of the head's modules."""
    from mcore_qwen35.compat.device import start_meta
    from mcore_qwen35.planner.inspection import build_on_meta
    from mcore_qwen35.trainer.groups import pretend_to_be
    from mcore_qwen35.trainer.settings import megatron_settings
    from mcore_qwen35.weights.shards import sharded_parameters

    start_meta(with_transformer_engine=True)
    run, shapes, classes = make_run(document), [], set()
    settings = megatron_settings(run, "meta")
    for pp_rank in range(run.sizes.pp):
        with pretend_to_be(run, pp_rank):
            for plan in run.placement.stages_of(pp_rank):
                stage = build_on_meta(run, settings, plan)
                shapes.append(
                    {
                        (shard.key, shard.global_shape, shard.box)
                        for held in sharded_parameters(stage)
                        for shard in held.shards
                    }
                )
                if plan.has_mtp:
                    classes |= {type(module).__name__ for module in stage.mtp.modules()}
    return shapes, classes


@pytest.mark.te
@pytest.mark.parametrize(
    "source",
    [*(path for path in CONFIGS if "397b" in path.stem), "E(|tt)*30,|mL"],
    ids=lambda source: getattr(source, "stem", source),
)
def test_every_stage_of_the_397b_builds_from_fused_modules_with_the_torch_backends_keys(source):
    document = on_256(source) if isinstance(source, str) else yaml.safe_load(source.read_text())
    document |= {"megatron": {}, "optimizer": {}}  # The torch backend lacks some of their settings.
    (fused, classes), (plain, _) = (
        on_one_rank(built_on_meta, merged(document, {"model": {"backend": name}}))
        for name in ("transformer_engine", "torch")
    )
    assert fused == plain
    assert {
        "TELayerNormColumnParallelLinear",
        "TEDotProductAttention",
        "TEGroupedMLP",
        "TEColumnParallelGroupedLinear",
    } <= classes


@pytest.mark.te
@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"megatron": {"fp8": "hybrid", "fp8_recipe": recipe}}
            for recipe in ("delayed", "tensorwise", "blockwise", "mxfp8")
        ),
        {
            "megatron": {
                "recompute_granularity": "selective",
                "recompute_modules": ["layernorm", "moe_act"],
                "moe_shared_expert_overlap": True,
            }
        },
        {"optimizer": {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}},
        {
            "optimizer": {
                "use_precision_aware_optimizer": True,
                "optimizer_cpu_offload": True,
                "optimizer_offload_fraction": 1,
            }
        },
    ],
    ids=str,
)
def test_gpu_only_settings_are_accepted_and_build(changes):
    document = merged(
        {"model": {"path": "qwen3.5-35b-a3b", "init": "random"}}, parallel("(E)t*20|t*20|mL", ep=16), changes
    )
    assert report(document)["backend"] == "transformer_engine"


@pytest.mark.te
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (parallel(tp=4) | {"megatron": {"fp8": "hybrid"}}, "4120 rows on a TP rank. Use TP 1 or 2"),
        ({"megatron": {"fp8": "hybrid"}, "data": {"seq_length": 4100}}, "4100 tokens"),
        ({"optimizer": {"use_precision_aware_optimizer": True}, "ddp": {"grad_reduce_in_fp32": False}}, "one dtype"),
    ],
    ids=["fp8-width", "fp8-tokens", "mixed-gradients"],
)
def test_setting_that_would_fail_only_on_the_gpus_is_refused(changes, words):
    command("check", {"model": {"path": "qwen3.5-27b", "init": "random"}}, changes).assert_refused(words)
