"""Real conversations, with Qwen3.5's real template."""

import json
import math

import pytest

from harness.chat import opened, write_tokenizer
from harness.commands import command, into, read_metrics
from harness.scenarios import parallel
from harness.tiny import ATTENTION, GDN, write_model, write_rows


@pytest.fixture(scope="module")
def gsm8k(shared_data, tmp_path_factory):
    train, test = (
        [json.loads(line) for line in (shared_data / "chat" / f"gsm8k_{name}.jsonl").read_text().splitlines()]
        for name in ("train_first2000", "test")
    )
    model = write_model(tmp_path_factory.mktemp("gsm8k"), moe=False, layers=(GDN, ATTENTION), vocab_size=1024)
    template = (shared_data / "templates" / "qwen3_5_think.jinja").read_text()
    return write_tokenizer(model, [text for row in train[:300] for text in row.values()], 1024, template), train, test


def test_packing_fills_sequences_of_4096(gsm8k, tmp_path):
    model, train, _ = gsm8k
    path = write_rows(tmp_path / "train.jsonl", train)
    packs = opened(model, tmp_path, train=path, seq_length=4096, packing=True, shuffle=True).train
    lengths = packs.batch(range(len(packs))).lengths
    assert sum(map(len, lengths)) == 2000 and sum(map(sum, lengths)) >= 0.97 * 4096 * len(packs)


def test_fine_tuning_under_an_mtp_only_layout_lowers_both_held_out_losses(gsm8k, tmp_path):
    model, train, test = gsm8k
    valid = [
        {"path": str(write_rows(tmp_path / f"{name}.jsonl", test[at : at + 4]))} for name, at in (("a", 0), ("b", 4))
    ]
    document = {
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(write_rows(tmp_path / "train.jsonl", train[:100])), "valid": valid, "seq_length": 384},
        "train": {"train_iters": 16, "global_batch_size": 3, "eval_interval": 8},
        "optimizer": {"lr": 1e-2},
    }
    command("train", document, parallel("Ett|m|L"), into(tmp_path / "out")).succeeded()
    middle, last = (row for row in read_metrics(tmp_path / "out") if "valid_lm_loss" in row)
    for name in ("valid_lm_loss/a", "valid_lm_loss/b", "valid_mtp_loss/a", "valid_mtp_loss/b"):
        assert last[name] < middle[name] < math.log(1024)
