"""LoRA, and any mix of full, adapted and frozen parts."""

import pytest
import torch
from safetensors.torch import load_file

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics, read_safetensors
from harness.compare import assemble, assert_close, assert_same_training, relative_error
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.releases import release, write_release
from harness.scenarios import merged, our_logits, parallel, train

LORA = {"train": {"trainable": "lora"}, "lora": {"rank": 3, "alpha": 7}}
INTERLEAVED = {"layout": "Ett|tt|m|L", "pp": 2}
SHORT = {"train": {"micro_batch_size": 4}, "data": {"valid": None}}


def parts(**modes):
    return {"train": {"trainable": modes}}


@pytest.mark.parametrize(
    ("moe", "sizes", "options"),
    [
        (True, {"layout": "E|tttt|m|L"}, {}),
        pytest.param(
            True,
            {**INTERLEAVED, "tp": 2, "ep": 2},
            {"megatron": {"recompute_granularity": "full"}},
            marks=pytest.mark.versions,
        ),
        (True, {"tp": 4, "etp": 2}, {"ddp": {"overlap_param_gather": True}}),
        (False, {"tp": 2, "sp": False, "cp": 2}, {}),
        pytest.param(
            True, {**INTERLEAVED, "tp": 2, "etp": 2}, {"model": {"backend": "transformer_engine"}}, marks=pytest.mark.te
        ),
    ],
    ids=str,
)
def test_adapters_train_like_one_rank(base, one_rank, moe, sizes, options):
    """B starts at zero, so only the later steps show that A's gradient is right."""
    documents = base(moe=moe), LORA, SHORT
    outcome = train(*documents, options, parallel(**sizes))
    assert_same_training(outcome, one_rank(*documents))
    assert all(key.endswith(("lora_A", "lora_B")) for key, _, _ in outcome.gradients)


def live_logits(document):
    """Of the stages themselves, adapters unmerged, as `load_optimizer` restores them."""
    return on_one_rank(
        our_logits, merged(document, {"model": {"path": document["output"]["dir"], "load_optimizer": True}})
    )


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5-dense", "qwen3-next"])
def test_live_model_merged_export_and_peft_give_the_same_logits(base, rows, tmp_path, family):
    import transformers
    from peft import PeftModel

    config, tensors = release(family)
    source = write_release(tmp_path / "source", config, {name: tensor.float() for name, tensor in tensors.items()})
    steps = {
        "model": {"path": str(source)},
        "train": {"train_iters": 2, "global_batch_size": 1},
        "optimizer": {"lr": 0.05, "adam_eps": 1e-8},
    }
    document = merged(base(), LORA, steps, into(tmp_path / "out", export=True))
    command("train", document, parallel("Etttt|mL", tp=2)).succeeded()
    ids = torch.tensor([rows[0]["input_ids"]])
    logits, mtp_logits = (x[:, : ids.shape[1]] for x in live_logits(document))

    plain = getattr(transformers, config["architectures"][0]).from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        assert relative_error(logits, plain(ids).logits) > 0.1
        assert relative_error(logits, PeftModel.from_pretrained(plain, tmp_path / "out" / "adapter")(ids).logits) < 1e-4
        expected, mtp_expected = Reference(tmp_path / "out" / "hf").logits(ids)
    assert relative_error(logits, expected) < 1e-4
    assert relative_error(mtp_logits[:, :-1], mtp_expected) < 1e-4

    exported = read_safetensors(tmp_path / "out" / "hf")
    changed = {
        name.removesuffix(".weight").rpartition(".")[2]
        for name in tensors
        if not torch.equal(exported[name], tensors[name].float())
    }
    gdn = (
        {"in_proj_qkvz", "in_proj_ba"}
        if family == "qwen3-next"
        else {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}
    )
    assert changed - {"gate_up_proj"} == gdn | {
        "fc",
        *(f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")),
    }
    head = {name: tensor for name, tensor in exported.items() if name.startswith("mtp.")}
    assert_identical(load_file(tmp_path / "out" / "adapter" / "mtp.safetensors"), head)


def test_adapters_get_the_gradients_that_peft_computes(base, rows, tmp_path):
    from peft import PeftModel

    from mcore_qwen35.model.architecture.trainable import A, B

    options = {
        "mtp": {"num_steps": 0},
        "megatron": {"moe_aux_loss_coeff": 0},
        "optimizer": {"lr": 0.05},
        "train": {"train_iters": 1},
    }
    document = merged(base(), LORA, options, into(tmp_path, export=True))
    command("train", document).succeeded()
    ours = assemble(train(document, {"model": {"path": str(tmp_path), "load_optimizer": True}}, steps=1).gradients)
    reference = Reference(base()["model"]["path"])
    PeftModel.from_pretrained(reference.model, tmp_path / "adapter", is_trainable=True)
    reference.losses(rows[:8])[0].backward()
    layer = reference.model.model.layers[1]
    gdn = [getattr(layer.linear_attn, f"in_proj_{name}") for name in ("qkv", "z", "b", "a")]
    expected = {
        f"self_attention.in_proj{A}": torch.cat([module.lora_A["default"].weight.grad for module in gdn]),
        f"self_attention.in_proj.weight.z{B}": gdn[1].lora_B["default"].weight.grad,
        f"mlp.experts.experts.linear_fc2{A}": layer.mlp.experts.lora_A["default"].weight.grad.view(8, 3, -1),
    }
    assert_close({key: ours[f"decoder.layers.1.{key}"] for key in expected}, expected)


def test_adapted_trunk_with_a_full_head_and_only_some_targets(base, one_rank):
    documents = base(), LORA, SHORT, parts(language_model="lora", mtp="full"), {"lora": {"targets": "gdn"}}
    outcome = train(*documents, parallel("Ett|tt|m|L"))
    assert_same_training(outcome, one_rank(*documents))
    trained = {key for key, _, _ in outcome.gradients}
    assert {key for key, _, _ in outcome.weights if key.startswith("mtp.")} < trained
    assert all(
        ".lora_" in key and ("in_proj" in key or "out_proj" in key) for key in trained if not key.startswith("mtp.")
    )


@pytest.mark.versions
@pytest.mark.parametrize(
    "trunk", [parts(language_model="frozen", mtp="lora"), {"mtp": {"detach": True}}], ids=["frozen", "detached"]
)
def test_selective_recompute_reaches_the_heads_adapters(base, one_rank, trunk):
    documents = base(), LORA, SHORT, trunk, {"lora": {"targets": "experts"}}
    recomputed = {"megatron": {"recompute_granularity": "selective", "recompute_modules": ["moe"]}}
    assert_same_training(train(*documents, recomputed), one_rank(*documents))


def test_frozen_head_passes_its_gradient_to_the_trunk_and_goes_beside_the_adapter(base, one_rank, tmp_path):
    frozen = assemble(train(base(), parts(mtp="frozen"), parallel("Etttt|m|L"), steps=1).gradients)
    everything = assemble(one_rank(base()).gradients)
    assert_close(frozen, {key: gradient for key, gradient in everything.items() if not key.startswith("mtp.")})
    document = merged(base(), SHORT, parts(language_model="lora", mtp="frozen"), {"train": {"train_iters": 1}})
    command("train", document, into(tmp_path, export=True)).succeeded()
    assert "mtp.fc.weight" in load_file(tmp_path / "adapter" / "mtp.safetensors")


def test_frozen_routers_leave_every_other_gradient_as_it_was(base, one_rank):
    frozen = assemble(train(base(), parts(router="frozen"), parallel("Etttt|mL"), steps=1).gradients)
    assert_close(frozen, {key: g for key, g in assemble(one_rank(base()).gradients).items() if "router" not in key})


def test_lora_run_resumes_in_another_arrangement_and_a_branch_merges_it(base, tmp_path):
    document = merged(base(), LORA, SHORT, {"optimizer": {"lr": 1e-3}})
    command("train", document, into(tmp_path / "whole", export=True)).succeeded()
    command(
        "train", document, parallel(tp=2, etp=2, world=4), {"train": {"train_iters": 2}}, into(tmp_path / "resumed")
    ).succeeded()
    command("train", document, {"lora": {"rank": 4}}, into(tmp_path / "resumed")).assert_refused("lora.rank")
    command("train", document, parallel("Etttt|mL"), into(tmp_path / "resumed")).succeeded()
    assert_close(read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "whole"))

    branch = merged(
        document,
        {"model": {"path": str(tmp_path / "whole")}, "train": {"train_iters": 0}},
        into(tmp_path / "branch", export=True),
    )
    assert "No PEFT adapter is written" in command("train", branch).succeeded().err
    assert_identical(read_safetensors(tmp_path / "branch" / "hf"), read_safetensors(tmp_path / "whole" / "hf"))
    command("export", branch, arguments=["--adapter"]).assert_refused("can't be a PEFT adapter")


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_detached_head_trains_and_the_trunk_gets_the_gradients_of_a_run_without_it(base, one_rank, tied):
    documents = base(tied=tied), SHORT
    detached = assemble(train(*documents, {"mtp": {"detach": True}}, parallel("Etttt|m|L", ep=2), steps=2).gradients)
    head = {key: detached.pop(key) for key in list(detached) if key.startswith("mtp.")}
    assert_close(detached, assemble(one_rank(*documents, {"mtp": {"num_steps": 0}}, steps=1).gradients))
    attached = assemble(one_rank(*documents, steps=1).gradients)
    assert_close(head, {key: attached[key] for key in head})


@pytest.mark.parametrize("device", ["any", pytest.param("virtual GPU", marks=pytest.mark.gpu)])
def test_dropout_changes_training_and_survives_recompute(base, device):
    """Comparing the runs also requires the copies of a factor on TP ranks to stay equal."""
    documents, dropout = (base(moe=False), LORA, {"train": {"micro_batch_size": 4}}), {"lora": {"dropout": 0.3}}
    sizes = parallel(tp=2, sp=False)
    plain, dropped = train(*documents, sizes), train(*documents, dropout, sizes)
    assert dropped.metrics[0]["lm_loss"] == plain.metrics[0]["lm_loss"]  # B is still zero.
    assert dropped.metrics[0]["grad_norm"] != pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-3)
    assert_same_training(train(*documents, dropout, sizes, {"megatron": {"recompute_granularity": "full"}}), dropped)


def test_with_dropout_validation_sees_the_merged_model(base, rows, tmp_path):
    document = merged(base(), LORA, {"lora": {"dropout": 0.5}, "optimizer": {"lr": 0.05}}, into(tmp_path, export=True))
    command("train", document, {"train": {"micro_batch_size": 4}}, parallel(tp=2, etp=2)).succeeded()
    expected = Reference(tmp_path / "hf").losses(rows[:5])[0].item()
    assert read_metrics(tmp_path)[-1]["valid_lm_loss"] == pytest.approx(expected, rel=1e-5)
