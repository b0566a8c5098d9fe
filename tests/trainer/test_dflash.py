"""`train.trainable: dflash`"""

import json
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics, read_safetensors
from harness.compare import assemble, assert_close, assert_same_training
from harness.drafters import AS_PUBLISHED, DFLASH, served_loss, their_class, write_their_drafter
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, train
from harness.tiny import SEQ, write_rows
from mcore_qwen35.errors import UserError

SMALL = merged(DFLASH, {"dflash": {"block_size": 4, "num_hidden_layers": 2, "num_anchors": 5}})


def a_few_blocks_at_once():
    from mcore_qwen35.model.drafters.dflash import blocks as dflash_blocks

    dflash_blocks._ROWS_AT_ONCE = 12


@pytest.mark.parametrize(
    ("changes", "loss", "packing"),
    [({}, "cross_entropy", True), (AS_PUBLISHED, "kl", False), ({}, "tv", True)],
    ids=["plain", "published", "tv"],
)
def test_loss_and_gradients_are_those_of_their_drafter_run_a_block_at_a_time(
    base, model_folder, rows, tmp_path, changes, loss, packing
):
    folder = write_their_drafter(tmp_path / "drafter", **changes)
    whole, lengths = [row for row in rows if len(row["input_ids"]) == SEQ], [24, 9, 13, 24, 18, 2]
    rows = [{name: held[:length] for name, held in row.items()} for row, length in zip(whole, lengths, strict=False)]
    own = {"dflash": {"path": str(folder), "loss": loss, "loss_decay_gamma": 3}}
    own["data"] = {"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "packing": packing, "valid": None}
    own["train"] = {"micro_batch_size": 2, "global_batch_size": 4 if packing else 6}
    outcome = train(base(), DFLASH, own, steps=1, prepare=a_few_blocks_at_once)
    assert outcome.metrics[0]["tokens"] == sum(len(row["input_ids"]) for row in rows)

    drafter = their_class().from_pretrained(folder)
    expected = served_loss(drafter, Reference(model_folder()).model, rows, gamma=3, loss=loss)
    expected.backward()
    assert outcome.metrics[0]["dflash_loss"] == pytest.approx(expected.item(), rel=1e-5)
    gradients = {f"dflash.{name}": parameter.grad for name, parameter in drafter.named_parameters()}
    assert_close(assemble(outcome.gradients), gradients)


@pytest.mark.parametrize(
    ("model", "sizes", "options"),
    [
        ({}, {"layout": "Ett|tt|m|L"}, {"train": {"micro_batch_size": 2}}),
        ({"tied": True}, {"layout": "Et|tt|tm|L", "pp": 2}, {"megatron": {"recompute_granularity": "full"}}),
        pytest.param({}, {"layout": "Ett|ttmL", "tp": 2, "cp": 2}, {}, marks=pytest.mark.versions),
        ({"moe": False}, {"tp": 2, "sp": False, "world": 4}, {"ddp": {"overlap_param_gather": True}}),
        pytest.param({}, {"layout": "Ett|ttm|L"}, {"model": {"backend": "transformer_engine"}}, marks=pytest.mark.te),
    ],
    ids=str,
)
def test_layout_trains_the_drafter_like_one_rank(base, one_rank, model, sizes, options):
    loss = "tv" if "tp" in sizes else "kl"
    common = merged(base(**model), SMALL, {"dflash": {"loss": loss}, "megatron": {"moe_aux_loss_coeff": 0}})
    assert_same_training(train(common, options, parallel(**sizes), steps=2), one_rank(common, steps=2))


def test_bf16_has_nearly_the_loss_of_fp32(base, one_rank):
    wide, narrow = (
        one_rank(base(), SMALL, {"model": {"dtype": name}}, steps=1).metrics[0] for name in ("fp32", "bf16")
    )
    assert narrow["dflash_loss"] == pytest.approx(wide["dflash_loss"], rel=2**-8)


def test_a_run_resumes_in_another_layout_and_their_package_loads_its_export(base, tmp_path):
    whole = command("train", base(), SMALL, into(tmp_path / "whole", export=True)).succeeded()
    assert "the MTP head and the `mtp:` keys are unused" in whole.err
    assert sorted(path.name for path in (tmp_path / "whole").glob("*/config.json")) == ["config.json"]
    parts = merged(base(), SMALL, into(tmp_path / "parts"))
    command("train", parts, {"train": {"train_iters": 1}}).succeeded()
    command("train", parts, {"dflash": {"target_layer_ids": [1]}}).assert_refused("dflash.target_layer_ids changed")
    command("train", parts, parallel("Etttt|m|L")).succeeded()
    command("export", parts).succeeded()
    exported = read_safetensors(tmp_path / "whole" / "dflash")
    assert_close(read_safetensors(tmp_path / "parts" / "dflash"), exported, 1e-5)
    assert {"dflash_loss", "valid_dflash_slot3_agreement"} < read_metrics(tmp_path / "parts")[-1].keys()

    saved = {key: tensor for key, tensor in read_checkpoint(tmp_path / "whole").items() if key.startswith("dflash.")}
    drafter, report = their_class().from_pretrained(tmp_path / "whole" / "dflash", output_loading_info=True)
    assert not any(report.values())
    assert_identical({f"dflash.{name}": tensor for name, tensor in drafter.state_dict().items()}, saved)
    assert (drafter.block_size, drafter.mask_token_id, drafter.target_layer_ids) == (4, 95, [0, 1, 2])
    assert drafter.config.rope_parameters["rope_theta"] == 100


def test_a_run_from_their_drafter_resumes_without_it_and_a_branch_keeps_it(base, tmp_path):
    folder = write_their_drafter(tmp_path / "theirs", **AS_PUBLISHED)
    first = read_safetensors(folder)
    run = merged(base(), DFLASH, {"dflash": {"path": str(folder)}}, into(tmp_path / "run", export=True))
    command("train", run, {"train": {"train_iters": 0}}).succeeded()
    assert_identical(read_safetensors(tmp_path / "run" / "dflash"), first)
    shutil.rmtree(folder)
    command("train", run, {"train": {"train_iters": 1}}).succeeded()
    assert not torch.equal(read_safetensors(tmp_path / "run" / "dflash")["fc.weight"], first["fc.weight"])
    branch = merged(base(), DFLASH, {"model": {"path": str(tmp_path / "run")}}, into(tmp_path / "branch"))
    command("train", branch).assert_refused("has other sizes or target layers")


def test_a_drafter_is_causal_in_either_spelling(base, tmp_path):
    def loss(name, spell):
        config = write_their_drafter(tmp_path / name) / "config.json"
        spell(values := json.loads(config.read_text()))
        config.write_text(json.dumps(values))
        return train(base(), DFLASH, {"dflash": {"path": str(config.parent)}}, steps=1).metrics[0]["dflash_loss"]

    theirs = loss("z-lab", lambda values: values.update(is_causal=True))
    assert loss("vllm", lambda values: values["dflash_config"].update(causal=True)) == theirs != loss("plain", len)


def test_a_drafter_for_random_weights_is_warned_of_and_a_trained_run_cannot_turn_into_one(base, tmp_path):
    run = merged(base(), {"model": {"init": "random"}, "train": {"train_iters": 0}})
    assert "stay random" in command("train", run, DFLASH, into(tmp_path / "a")).succeeded().err
    assert "stay random" not in command("train", run, into(tmp_path / "b")).succeeded().err
    command("train", run, DFLASH, into(tmp_path / "b")).assert_refused("train.trainable was")


def test_the_defaults_for_the_35b_read_the_layers_that_its_published_drafter_does():
    drafter = make_run(DFLASH, {"model": {"path": "qwen3.5-35b-a3b"}}).standalone.sizes
    assert (drafter.target_layer_ids, drafter.block_size) == ((1, 10, 19, 28, 37), 16)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"dflash": {"target_layer_ids": [1, 4]}},
            "dflash.target_layer_ids holds 4, and the model's layers are 0 to 3",
        ),
        ({"dflash": {"target_layer_ids": -1}}, "holds -1.*output of zero-based"),
        ({"dflash": {"target_layer_ids": "1, 1"}}, "none twice"),
        ({"dflash": {"mask_token_id": 96}}, "must be below 96"),
        ({"dflash": {"num_attention_heads": 3, "num_key_value_heads": 2}}, "must be a multiple"),
        ({"dflash": {"path": "nowhere"}}, "no folder or Hub id"),
        ({"dflash": {"path": ".", "block_size": 4}}, "dflash.block_size comes from the config of dflash.path"),
        ({"dflash": {"block_size": 4}, "train": {"trainable": "all"}}, "would have no effect"),
        ({"train": {"trainable": {"dflash": "full", "language_model": "lora"}}}, "trains on a frozen model"),
        (parallel("Ett|ttL"), "has no m, which is where the DFlash drafter goes"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(base, changes, words):
    with pytest.raises(UserError, match=words):
        make_run(base(), DFLASH, changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 64}, "hidden_size is 64, and the model's is 32"),
        ({"vocab_size": 100}, "vocab_size is 100, and the model's is 96"),
        ({"num_target_layers": 40}, "num_target_layers is 40, and the model has 4"),
        ({"hidden_act": "sulu"}, "no Qwen3 config"),
        ({"rope_parameters": {"rope_theta": 10, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_swa": True}, "use_swa"),
        ({"architectures": ["DFlash3DraftModel"]}, "DFlash3DraftModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size is missing"),
        ({"dflash_config": None}, "no DFlash drafter"),
        ({"intermediate_size": 8}, "its config makes it [8, 32]"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 10}}, "no Qwen3 config"),
    ],
    ids=str,
)
def test_a_drafter_that_does_not_fit_is_named(base, tmp_path, changes, words):
    config = write_their_drafter(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    command("check", base(), DFLASH, {"dflash": {"path": str(tmp_path)}}).assert_refused(words)
