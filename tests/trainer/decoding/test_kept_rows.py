"""Rows that took compute are never replaced, and `generate` finishes what it began."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.commands import command, into
from harness.scenarios import merged, parallel
from tests.trainer.decoding.test_commands import asking, generations

PROMPTS = [{"input_ids": [token, 2 * token]} for token in range(1, 7)]


@pytest.fixture
def run(base, tmp_path):
    return merged(base(moe=False), asking(tmp_path, PROMPTS, temperature=1))


def with_keys(**keys):
    return {"generate": keys}


def test_eval_and_another_generate_leave_the_rows_as_they_are(run, model_folder, tmp_path):
    command("generate", run).succeeded()
    path = tmp_path / "out" / "generations.jsonl"
    before = path.read_bytes()
    for _ in range(2):
        command("eval", run, with_keys(temperature=0)).succeeded()
    assert len(list(tmp_path.glob("out/**/eval-generations.jsonl"))) == 2
    command("generate", run, with_keys(temperature=0.5)).assert_refused("generate.temperature 1.0", "output_dir")
    command("generate", run, with_keys(model=str(model_folder()))).assert_refused("other weights")
    command("generate", run, with_keys(limit=2)).assert_refused("other prompts")
    command("generate", run, asking(tmp_path, PROMPTS[::-1], temperature=1)).assert_refused("other prompts")
    (tmp_path / "out" / ".generations.json").unlink()  # as an earlier release left it
    command("generate", run).assert_refused("nothing says how its rows were sampled")
    assert path.read_bytes() == before


def test_generate_finishes_the_rows_that_a_kill_left(run, tmp_path):
    command("generate", run).succeeded()
    whole = shutil.copytree(tmp_path / "out", tmp_path / "whole")
    lines = (whole / "generations.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "out" / "generations.jsonl").write_text(lines[4] + lines[1] + lines[2][:30])
    result = command("generate", run, parallel("Etttt|mL", world=4), ranks=4).succeeded()
    assert "2 rows already, so 4 prompts are left" in result.err
    assert "0 prompts are left" in command("generate", run).succeeded().err
    for name in ("generations.jsonl", "acceptance.json"):
        assert (tmp_path / "out" / name).read_text() == (whole / name).read_text()


def test_a_whole_line_that_is_not_ours_is_never_taken_for_a_cut_one(run, tmp_path):
    command("generate", run).succeeded()
    path = tmp_path / "out" / "generations.jsonl"
    path.write_text(path.read_text() + '{"text": "mine"}')
    command("generate", run).assert_refused("line 7")
    assert '{"text": "mine"}' in path.read_text()


def test_a_reply_is_not_cut_at_256_tokens_and_those_that_are_cut_are_counted(model_folder, tmp_path):
    folder = model_folder(moe=False, max_position_embeddings=300, vocab_size=2000)
    written = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[1, 2]]), max_new_tokens=298)
    unsaid = min(set(range(2000)) - set(written[0].tolist()))
    model = {"model": {"path": str(folder), "dtype": "float32"}}
    run = merged(model, asking(tmp_path, PROMPTS[:1], max_new_tokens=None, stop_token_ids=[unsaid], drafter="none"))
    assert "1 replies were cut short" in command("generate", run).succeeded().out
    assert len(generations(tmp_path / "out")[0]["input_ids"]) == 300


def test_a_generation_config_is_applied_as_in_transformers_or_refused(run, tmp_path):
    folder = shutil.copytree(run["model"]["path"], tmp_path / "model")
    run = merged(run, {"model": {"path": str(folder)}}, with_keys(temperature=None, max_new_tokens=20))
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5}))
    command("generate", run).succeeded()
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([row["input_ids"] for row in PROMPTS]), max_new_tokens=20)
    assert [row["input_ids"] for row in generations(tmp_path / "out")] == expected.tolist()
    (folder / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 3}))
    command("generate", run, into(tmp_path / "again")).assert_refused("no_repeat_ngram_size", "use_generation_config")
    command("generate", run, into(tmp_path / "again"), with_keys(use_generation_config=False)).succeeded()
