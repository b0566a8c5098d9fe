"""Decoding with DFlash, against transformers' greedy output and the dflash package's rounds."""

import json
import random
import tempfile
from pathlib import Path

import pytest

from harness.commands import command, into
from harness.decoding import decode, make_job
from harness.drafters import AS_PUBLISHED, DFLASH, their_class, their_rounds, write_their_drafter
from harness.reference import Reference
from harness.scenarios import merged, parallel
from harness.tiny import write_rows
from mcore_qwen35.errors import UserError

NEW = 12
_random = random.Random(2)
_SHARED = _random.choices(range(12), k=18)
PROMPTS = [_random.choices(range(12), k=length) for length in (1, 7, 3)] + [[*_SHARED, 1], [*_SHARED, 2, 3]]
SETTINGS = {"generate": {"max_new_tokens": NEW, "batch_size": 2, "prefill_tokens": 10}}


def tuned(base, trained, folder, drafter, iterations):
    data = {"train": str(Path(trained["model"]["path"]).parent / "rows.jsonl"), "valid": None}
    own = {
        "data": data,
        "train": {"train_iters": iterations, "micro_batch_size": 8},
        "dflash": drafter | {"loss": "kl"},
    }
    run = merged(base(), trained, DFLASH, own, into(folder, export=True))
    command("train", run).succeeded()
    return run


@pytest.fixture(scope="module")
def run(base, trained, tmp_path_factory):
    return tuned(base, trained, tmp_path_factory.mktemp("dflash"), {"block_size": 4, "num_hidden_layers": 2}, 40)


def assert_theirs(generations, trained, folder, block_size=None):
    reference, drafter = Reference(trained["model"]["path"]), their_class().from_pretrained(folder)
    for done, prompt in zip(generations, PROMPTS, strict=True):
        output, theirs = their_rounds(drafter, reference.model, prompt, NEW, block_size)
        assert done.output == reference.greedy(prompt, NEW, None) == output
        # They cut the last round short at the end of the row, where we count as vLLM does.
        assert [1 + accepted for accepted in done.accepted[:-1]] == theirs[:-1]
    # The rounds compared accept none, one, and several of their drafts.
    assert {min(accepted, 2) for done in generations for accepted in done.accepted[:-1]} == {0, 1, 2}


def test_output_is_plain_greedy_and_rounds_are_their_packages_in_every_layout(trained, run):
    folder = Path(run["output"]["dir"]) / "dflash"
    document = merged(trained, SETTINGS, {"generate": {"drafter": str(folder)}})
    cases = [{}, {"num_speculative_tokens": 2}, {"prefix_reuse": False, "overlap": False}]
    alone = decode(document, prompts=PROMPTS, cases=cases)
    assert_theirs(alone[0], trained, folder)
    assert_theirs(alone[1], trained, folder, block_size=3)
    expected = [[(done.output, done.accepted) for done in generations] for generations in alone]
    assert expected[0] == expected[2] and sum(done.computed for done in alone[0]) < sum(map(len, PROMPTS))
    for sizes in ({"layout": "Et|tt|tm|L"}, {"layout": "Et|t|tt|L", "pp": 2, "tp": 2}):
        found = decode(document, parallel(**sizes), prompts=PROMPTS, cases=cases)
        assert [[(done.output, done.accepted) for done in generations] for generations in found] == expected


def test_a_drafter_with_yarn_and_a_sliding_window_takes_their_rounds(base, trained, tmp_path):
    theirs = write_their_drafter(tmp_path / "theirs", **AS_PUBLISHED)
    tuned(base, trained, tmp_path, {"path": str(theirs)}, 100)
    (generations,) = decode(trained, SETTINGS, {"generate": {"drafter": str(tmp_path / "dflash")}}, prompts=PROMPTS)
    assert_theirs(generations, trained, tmp_path / "dflash")


def test_a_dflash_run_decodes_with_its_own_drafter_or_the_models_head(run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])

    def summary(**keys):
        own = {"generate": {"prompts": str(prompts), "output_dir": tempfile.mkdtemp(dir=tmp_path), **keys}}
        return json.loads(command("generate", run, SETTINGS, own, arguments=["--json"]).succeeded().out)

    own, exported, head = summary(), summary(drafter=run["output"]["dir"] + "/dflash"), summary(drafter="mtp")
    assert own["accepted_per_position"] == exported["accepted_per_position"] != head["accepted_per_position"]


@pytest.mark.parametrize(
    ("model", "keys", "words"),
    [
        ({}, {"num_speculative_tokens": 4}, "a drafter of block_size 4 drafts up to 3"),
        ({}, {"drafter": "mpt"}, "mpt is not mtp, dflash or none, and no folder"),
        ({}, {"drafter": "dflash"}, "is no checkpoint with a DFlash drafter"),
        ({"vocab_size": 64}, {}, "generate.drafter .*vocab_size is 96, and the model's is 64"),
        ({"layers": ("full_attention",) * 2}, {}, "target_layer_ids holds 2, and the model's layers are 0 to 1"),
    ],
    ids=str,
)
def test_a_drafter_that_cannot_serve_is_named(base, run, model, keys, words):
    with pytest.raises(UserError, match=words):
        make_job(base(**model), {"generate": {"drafter": run["output"]["dir"] + "/dflash"} | keys})
