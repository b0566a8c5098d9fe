"""Decoding on the virtual GPU. `test_images.py` has images and DFlash there."""

import json

import pytest

from harness.commands import command, into
from harness.decoding import decode
from harness.reference import Reference
from harness.scenarios import merged, parallel
from harness.tiny import ATTENTION, GDN, write_rows

pytestmark = pytest.mark.gpu

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 1], [3]]


@pytest.fixture(scope="module")
def model(model_folder):
    path = str(model_folder(layers=(GDN, ATTENTION)))
    return {"model": {"path": path, "dtype": "float32"}, "generate": {"max_new_tokens": 4, "stop_token_ids": []}}


def test_eval_with_drafts_gives_transformers_greedy_output(model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])
    document = merged(model, {"generate": {"prompts": str(prompts)}}, parallel("Ett|m|L"), into(tmp_path))
    command("eval", document, ranks=3).succeeded()
    rows = sorted(
        map(json.loads, (tmp_path / "generations.jsonl").read_text().splitlines()), key=lambda row: row["index"]
    )
    reference = Reference(model["model"]["path"])
    assert [row["output_ids"] for row in rows] == [reference.greedy(prompt, 4, None) for prompt in PROMPTS]


def test_a_seed_gives_the_same_samples_with_and_without_drafts(model):
    sampling = {"generate": {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "presence_penalty": 1.5}}
    cases = [{"num_speculative_tokens": drafts, "seed": seed} for seed, drafts in ((1, 0), (1, 2), (2, 2))]
    cases += [{"draft_sample_method": "probabilistic", "batch_size": size} for size in (1, 3)]
    found = decode(model, sampling, parallel(tp=2, ep=2), prompts=PROMPTS, cases=cases)
    outputs = [[done.output for done in generations] for generations in found]
    assert outputs[0] == outputs[1] != outputs[2] != outputs[3] == outputs[4]
