"""Training on images."""

import json
import shutil

import pytest
import torch

from harness.commands import assert_identical, command, into, read_safetensors
from harness.compare import assemble, assert_close, assert_same_training, relative_error, with_hugging_face_names
from harness.drafters import DFLASH
from harness.pictures import SeeingReference, picture, pictured_rows, write_seeing_model
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, our_logits, parallel, train
from harness.tiny import write_rows
from mcore_qwen35.model.vision.tower import tower_shapes
from mcore_qwen35.weights.hf.table import Naming, weight_table, whole_entries

TOWER = {"train": {"trainable": {"vision": "full"}}}
ADAPTED = {"train": {"trainable": {"language_model": "lora", "vision": "full"}}}
RECOMPUTED = {"megatron": {"recompute_granularity": "full"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = pictured_rows(folder)
    write_rows(folder / "rows.jsonl", rows)
    write_rows(folder / "text.jsonl", [row for row in rows if not row["images"]])
    write_seeing_model(folder / "moe")
    write_seeing_model(folder / "dense", "qwen3.5-dense")
    return folder


@pytest.fixture(scope="module")
def seeing(base, folder):
    def document(model="moe", rows="rows.jsonl"):
        data = dict.fromkeys(("train", "valid"), str(folder / rows))
        own = {"model": {"path": str(folder / model)}, "data": data, "megatron": {"moe_aux_loss_coeff": 0}}
        return merged(base(), own, {"train": {"eval_iters": 1}})

    return document


@pytest.fixture(scope="module")
def reference(folder):
    """transformers' model, and its inputs for each row."""
    model, rows = SeeingReference(folder / "moe"), (folder / "rows.jsonl").read_text().splitlines()
    return model, [model.inputs(json.loads(row), folder) for row in rows]


def test_logits_are_transformers_and_the_heads_are_those_of_merged_embeddings(seeing, reference):
    model, rows = reference
    ours = on_one_rank(our_logits, merged(seeing(), {"train": {"micro_batch_size": 8}}))
    for number, inputs in enumerate(rows[:8]):
        for found, expected in zip(ours, model.seen_logits(inputs), strict=True):
            assert relative_error(found[number, : len(expected)], expected.detach()) < 2e-5


def test_the_head_sees_the_image_before_the_model_does(seeing, folder, tmp_path):
    """Row 2 pairs the state of a text token with the first of the image's, so only the relay can change it."""
    first = json.loads((folder / "rows.jsonl").read_text().splitlines()[0])
    picture(12, 8, seed=99).save(tmp_path / "wide.png")
    rows = write_rows(tmp_path / "rows.jsonl", [first, first | {"images": [str(folder / "wide.png")]}])
    own = {"data": {"train": str(rows), "valid": None}, "train": {"micro_batch_size": 2, "global_batch_size": 2}}
    model, head = on_one_rank(our_logits, merged(seeing(), own))
    assert relative_error(model[0, :3], model[1, :3]) < 1e-6 > relative_error(head[0, :2], head[1, :2])
    assert relative_error(head[0, 2], head[1, 2]) > 0.01


@pytest.mark.parametrize("packing", [False, True])
def test_losses_and_gradients_are_transformers(seeing, reference, packing):
    model, rows = reference
    batch = {"data": {"packing": packing}, "train": {"micro_batch_size": 2, "global_batch_size": 8}}
    outcome = train(seeing(), TOWER, batch, parallel("Ett|tt|m|L"), steps=1)
    ends = torch.tensor([inputs["input_ids"].numel() for inputs in rows]).cumsum(0).tolist()
    lm_loss, mtp_loss, expected = model.gradients(rows[: ends.index(outcome.metrics[0]["tokens"]) + 1], 0.3)
    assert [outcome.metrics[0][name] for name in ("lm_loss", "mtp_loss")] == pytest.approx(
        [lm_loss, mtp_loss], rel=1e-5
    )
    run = make_run(seeing(), TOWER)
    table = weight_table(run.architecture, Naming.of_tensors(expected), mtp=True)
    table |= whole_entries(tower_shapes(run.vision.config), "vision.", "model.visual.")
    assert_close(with_hugging_face_names(assemble(outcome.gradients), table), expected)


@pytest.mark.parametrize(
    ("model", "common", "sizes", "options"),
    [
        ("moe", TOWER, {"layout": "Et|tt|tm|L", "pp": 2}, RECOMPUTED | {"mtp": {"loss_stage": "mtp"}}),
        pytest.param("moe", TOWER, {"layout": "Etttt|mL", "tp": 2, "cp": 2}, {}, marks=pytest.mark.versions),
        # In some micro-batches one data-parallel rank has images and the other none.
        ("moe", TOWER, {"layout": "Ett|ttmL", "ep": 2}, {"ddp": {"overlap_param_gather": True, "bucket_size": 2000}}),
        # An adapter's B is nothing but its updates, so Adam's magnifying of rounding shows in it undiluted.
        (
            "dense",
            ADAPTED | {"optimizer": {"adam_eps": 1e-2}},
            {"tp": 2, "sp": False},
            {"train": {"micro_batch_size": 4}},
        ),
        ("dense", {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2}}, {"layout": "E|tttt|mL", "cp": 2}, {}),
        (
            "dense",
            {"train": {"trainable": {"language_model": "frozen", "vision": "full"}}},
            {"layout": "Et|ttt|mL"},
            {},
        ),
        ("dense", merged(DFLASH, {"dflash": {"block_size": 3}}), {"layout": "Ett|tt|mL"}, {}),
        pytest.param("moe", TOWER, {"layout": "Etttt|mL"}, {"model": {"backend": "te"}}, marks=pytest.mark.te),
    ],
    ids=str,
)
def test_layout_trains_on_images_and_text_like_one_rank(seeing, one_rank, model, common, sizes, options):
    outcome = train(seeing(model), common, options, parallel(**sizes), steps=2)
    assert_same_training(outcome, one_rank(seeing(model), common, steps=2))


def tower_of(folder):
    return {name: tensor for name, tensor in read_safetensors(folder).items() if "visual" in name}


def test_a_trained_tower_resumes_and_exports_and_outlives_a_branch_on_text(seeing, folder, one_rank, tmp_path):
    run = merged(seeing("dense"), TOWER, into(tmp_path / "run", export=True))
    command("train", run, {"train": {"train_iters": 1}}).succeeded()
    command("train", run, {"train": {"train_iters": 2}}, parallel(tp=2)).succeeded()
    trained, exported = assemble(one_rank(seeing("dense"), TOWER, steps=2).weights), tower_of(tmp_path / "run" / "hf")
    assert_close(exported, {key.replace("vision", "model.visual"): trained[key] for key in trained if "vision" in key})
    assert not [name for name, tensor in tower_of(folder / "dense").items() if torch.equal(tensor, exported[name])]

    branch = {"model": {"path": str(tmp_path / "run")}, "train": {"train_iters": 1}}
    command("train", seeing("dense", "text.jsonl"), branch, into(tmp_path / "text", export=True)).succeeded()
    assert_identical(tower_of(tmp_path / "text" / "hf"), exported)


def test_a_checkpoint_of_text_takes_its_tower_from_the_first_source(seeing, folder, tmp_path):
    once = {"train": {"train_iters": 1}}
    text = command("train", seeing("dense", "text.jsonl"), once, into(tmp_path / "text")).succeeded()
    assert "vision tower" not in text.out
    branch = {"model": {"path": str(tmp_path / "text")}}
    images = command("train", seeing("dense"), once, branch, into(tmp_path / "run", export=True)).succeeded()
    assert "vision tower, embedding" in images.out
    assert_identical(tower_of(tmp_path / "run" / "hf"), tower_of(folder / "dense"))


def test_a_model_from_random_weights_exports_with_its_tower_and_a_processor(seeing, folder, tmp_path):
    shutil.copy(folder / "moe" / "config.json", tmp_path)
    own = {"model": {"path": str(tmp_path / "config.json"), "init": "random", "dtype": "bfloat16"}}
    own |= {"data": {"image_max_pixels": 64}, "train": {"train_iters": 1}}
    run = merged(seeing(), own, into(tmp_path / "run", export=True))
    command("train", run).assert_refused("would stay random", "vision: full")
    command("train", run, TOWER).succeeded()
    loaded = SeeingReference(tmp_path / "run" / "hf")
    assert loaded.processor.patch_size == 2
    tower = {f"model.visual.{name}": x.bfloat16() for name, x in loaded.model.model.visual.state_dict().items()}
    assert_identical(tower, tower_of(tmp_path / "run" / "hf"))


def test_check_counts_a_tower_that_the_run_holds(seeing, folder):
    def report(*changes):
        return json.loads(command("check", seeing(), *changes, arguments=["--json"]).succeeded().out)

    text, images, size = report(), report(TOWER), sum(x.numel() for x in tower_of(folder / "moe").values())
    assert images["parameters"] == text["parameters"] and text["parameters"]["vision"] == size
    assert images["ranks"][0]["parameters"] == text["ranks"][0]["parameters"] + size


def test_a_tower_with_no_images_to_learn_from_is_refused(seeing):
    held_out = {"data": {"valid": seeing("dense")["data"]["train"]}}
    command("train", seeing("dense", "text.jsonl"), TOWER, held_out).assert_refused("no row of data.train has an image")


@pytest.mark.parametrize("name", ["0.8B", "27B", "35B-A3B", "122B-A10B-FP8", "397B-A17B"])
def test_a_preset_with_images_has_its_releases_tower(shared_data, name):
    preset, released = (
        make_run(TOWER, {"model": {"path": path}})
        for path in (f"qwen3.5-{name.removesuffix('-FP8')}", str(shared_data / "configs" / f"Qwen3.5-{name}.json"))
    )
    assert tower_shapes(preset.vision.config) == tower_shapes(released.vision.config)
    assert preset.vision.image_token_id == released.vision.image_token_id
    assert preset.architecture.mrope_section == released.architecture.mrope_section
