"""Images in `generate`, against transformers' whole model."""

import json

import pytest
import torch

from harness.commands import command, into, read_metrics
from harness.compare import relative_error
from harness.decoding import make_job
from harness.drafters import write_their_drafter
from harness.pictures import IMAGE, SeeingReference, picture, write_pictures, write_seeing_model
from harness.ranks import on_one_rank
from harness.scenarios import merged, parallel
from harness.tiny import write_rows
from mcore_qwen35.compat.device import start_device

NEW, LONG = 6, list(range(1, 19))
# Prompts that share a beginning up to an image, through it, and through one of the same size with other pixels.
ROWS = [
    {"input_ids": [1, 2, IMAGE, 3, IMAGE, 4, 5], "images": ["large.webp", "tall.jpg"]},
    {"input_ids": [5, 6, 7]},
    {"input_ids": [*LONG, IMAGE, 7, 1], "images": ["wide.png"]},
    {"input_ids": [*LONG, IMAGE, 7, 2], "images": ["wide.png"]},
    {"input_ids": [*LONG, IMAGE, 7, 1], "images": ["other.png"]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    write_pictures(folder)
    picture(12, 8, seed=9).save(folder / "other.png")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    own = {"prompts": str(write_rows(folder / "prompts.jsonl", ROWS)), "max_new_tokens": NEW, "prefill_tokens": 7}
    return {"model": {"path": str(write_seeing_model(folder / "model")), "dtype": "float32"}, "generate": own}


@pytest.fixture(scope="module")
def reference(run):
    return SeeingReference(run["model"]["path"])


@pytest.fixture(scope="module")
def expected(reference, folder):
    options = {"max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    outputs = [reference.model.generate(**reference.inputs(row, folder), **options)[0, -NEW:].tolist() for row in ROWS]
    assert outputs[2] != outputs[4]
    return outputs


@pytest.mark.parametrize(
    ("sizes", "drafter"),
    [
        ({}, "none"),
        ({"layout": "Ett|tt|m|L", "pp": 2, "tp": 2}, "mtp"),
        ({"layout": "Ett|tt|mL"}, "dflash"),
        pytest.param({"layout": "Etttt|mL"}, "dflash", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_greedy_output_is_transformers(run, expected, tmp_path, sizes, drafter):
    drafter = str(write_their_drafter(tmp_path / "drafter")) if drafter == "dflash" else drafter
    document = merged(run, parallel(**sizes), {"generate": {"drafter": drafter}}, into(tmp_path))
    command("generate", document, ranks=make_job(document).run.sizes.world).succeeded()
    rows = [json.loads(line) for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    assert [row["output_ids"] for row in rows] == expected


def test_generations_with_images_are_training_data(run, tmp_path):
    command("generate", run, into(tmp_path)).succeeded()
    tuning = {"data": {"train": str(tmp_path / "generations.jsonl"), "seq_length": 64, "packing": False}}
    tuning["train"] = {"trainable": "mtp", "train_iters": 1, "global_batch_size": len(ROWS)}
    assert "5 images" in command("train", run, tuning, into(tmp_path)).succeeded().out
    assert read_metrics(tmp_path)[0]["supervised_tokens"] == NEW * len(ROWS)


def first_drafts(document):
    """The logits of the first round's two draft steps."""
    from mcore_qwen35.trainer.decoding.passes import decode_prompts
    from mcore_qwen35.trainer.decoding.prompts import Prompts
    from mcore_qwen35.trainer.decoding.sampling import DraftPicker

    logits, pick, job = [], DraftPicker.__call__, make_job(document)

    def recording(picker, hidden):
        logits.append(hidden[0, 0] @ picker._stage.output_weight.T)
        return pick(picker, hidden)

    DraftPicker.__call__ = recording
    decode_prompts(job, Prompts(job, print), start_device(), scored=False)
    return torch.stack(logits[:2]).clone()


@torch.no_grad()
def test_the_head_drafts_from_merged_embeddings_at_mrope_positions(run, reference, expected, folder, tmp_path):
    ours = on_one_rank(first_drafts, merged(run, {"generate": {"limit": 1}}, into(tmp_path)))
    drafted = [expected[0][0], int(ours[0].argmax())]
    inputs = reference.inputs(ROWS[0] | {"input_ids": ROWS[0]["input_ids"] + drafted}, folder)
    merged_embeddings, hidden, positions = reference.seen_states(inputs)
    cached = hidden[:, :-2]
    for logits in ours:
        length = cached.shape[1]
        read = {"inputs_embeds": merged_embeddings[:, 1 : length + 1]}
        output = reference.head.forward_layer(0, cached, positions[..., :length], None, **read)[:, -1:]
        assert relative_error(logits, reference.model.lm_head(output)[0, 0]) < 1e-5
        cached = torch.cat([cached, output], dim=1)


def test_a_bad_image_is_named_before_decoding(run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [ROWS[1], {"input_ids": [1, IMAGE], "image": "gone.png"}])
    result = command("generate", run, {"generate": {"prompts": str(prompts)}}, into(tmp_path))
    result.assert_refused("prompts.jsonl, line 2: the image gone.png is no file")
