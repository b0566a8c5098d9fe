"""YaRN, however a config or a run asks for it, against transformers."""

import json
import shutil

import pytest
import torch

from harness.commands import command, into
from harness.compare import relative_error
from harness.decoding import decode
from harness.pictures import SeeingReference, pictured_rows, write_seeing_model
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import make_run, merged, our_logits, parallel
from harness.tiny import text_config, write_rows
from mcore_qwen35 import UserError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ONE_ROW = {"train": {"global_batch_size": 1}}
PLAIN = text_config()["rope_parameters"]


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": {"path": str(folder)}}


@pytest.mark.parametrize(
    "more",
    [
        pytest.param({}, marks=pytest.mark.versions),
        {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5},
        {"attention_factor": 1.5},
    ],
    ids=str,
)
def test_the_logits_of_the_model_and_its_head_are_transformers(base, rows, tmp_path, more):
    model = edited(base()["model"]["path"], tmp_path / "model", rope_parameters=PLAIN | YARN | more)
    ids = torch.tensor([rows[0]["input_ids"]])
    expected, unstretched = (Reference(run["model"]["path"]).logits(ids) for run in (model, base()))
    for ours, theirs, plain in zip(
        on_one_rank(our_logits, merged(base(), ONE_ROW, model)), expected, unstretched, strict=True
    ):
        assert (
            relative_error(ours[:, : theirs.shape[1]], theirs.detach())
            < 2e-5
            < 0.01
            < relative_error(plain.detach(), theirs.detach())
        )


def test_each_way_to_ask_for_it_keeps_the_models_theta(base, tmp_path):
    source = base()["model"]["path"]
    old = {"type": "yarn", "factor": 4}
    ways = [
        edited(source, tmp_path / "a", rope_parameters=PLAIN | YARN),
        edited(source, tmp_path / "b", rope_scaling=YARN),
        edited(source, tmp_path / "c", rope_scaling=old, max_position_embeddings=64),
        edited(source, tmp_path / "d", rope_parameters=PLAIN | YARN, rope_scaling={"rope_type": "default"}),
        {"model": {"rope_scaling": YARN}},
    ]
    (model,) = {make_run(base(), way).architecture for way in ways}
    assert (model.rope_theta, model.rotary_dim, model.yarn.factor) == (100, 8, 4)


def test_it_stretches_the_positions_of_images(base, tmp_path):
    rope = PLAIN | YARN | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    plain, row = write_seeing_model(tmp_path / "plain"), pictured_rows(tmp_path)[3]
    reference = SeeingReference(edited(plain, tmp_path / "stretched", rope_parameters=rope)["model"]["path"])
    data = {"train": str(write_rows(tmp_path / "rows.jsonl", [row])), "valid": None}
    ours = on_one_rank(
        our_logits, merged(base(), ONE_ROW, {"model": {"path": str(plain), "rope_scaling": YARN}, "data": data})
    )
    for found, expected in zip(ours, reference.seen_logits(reference.inputs(row, tmp_path)), strict=True):
        assert relative_error(found[0, : len(expected)], expected.detach()) < 2e-5


def test_an_override_is_trained_exported_decoded_and_kept_at_a_resume(base, tmp_path):
    plain = merged(base(), {"train": {"train_iters": 1}}, into(tmp_path, export=True))
    document = merged(plain, {"model": {"rope_scaling": YARN}}, parallel("Etttt|mL"))
    command("train", document).succeeded()
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["rope_parameters"] == PLAIN | YARN
    prompt, settings = list(range(5, 45)), {"generate": {"max_new_tokens": 8, "stop_token_ids": []}}
    ((done,),) = decode(document, settings, prompts=[prompt])
    assert done.output == Reference(tmp_path / "hf").greedy(prompt, 8, None)
    command("train", plain).assert_refused("YaRN", "is now off")


def test_a_sequence_past_the_models_positions_gets_a_warning_that_names_it():
    long = {"model": {"path": "qwen3.5-0.8b"}, "data": {"seq_length": 524288}}
    (warning,) = make_run(long).warnings()
    assert "YaRN" in warning and "factor: 2, original_max_position_embeddings: 262144" in warning
    assert not make_run(long, {"model": {"rope_scaling": {"rope_type": "yarn", "factor": 2}}}).warnings()
    assert not make_run(long, {"data": {"seq_length": 262144}}).warnings()


def test_an_exported_adapter_keeps_it(base, tmp_path):
    lora = {"model": {"rope_scaling": YARN}, "train": {"trainable": "lora", "train_iters": 1}}
    command("train", base(), ONE_ROW, lora, into(tmp_path, export=True)).succeeded()
    assert make_run(base(), {"model": {"path": str(tmp_path / "adapter")}}).architecture.yarn.factor == 4


@pytest.mark.parametrize("keys", [{"type": "yarn"}, {"factor": 4}], ids=str)
def test_its_keys_under_the_default_type_are_refused(base, tmp_path, keys):
    with pytest.raises(UserError, match="keys of YaRN would be ignored"):
        make_run(base(), edited(base()["model"]["path"], tmp_path / "model", rope_parameters=PLAIN | keys))
