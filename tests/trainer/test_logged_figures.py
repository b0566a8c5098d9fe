"""The validation loss and the expected acceptance, against transformers."""

import json
import shutil

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from harness.commands import command, into, read_metrics
from harness.drafters import DFLASH
from harness.host import token_losses
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel
from harness.tiny import write_rows

UNCHANGED = {"train": {"train_iters": 1, "global_batch_size": 4}, "optimizer": {"lr": 0}}


def test_validation_samples_all_of_a_sorted_file_and_weighs_sources_by_their_whole_size(base, model_folder, tmp_path):
    reference = Reference(model_folder())
    easy = [1, *reference.greedy([1], 7, None)]
    hard = list(range(8))
    sources = {"sorted": [easy] * 40 + [hard] * 40, "short": [easy] * 4}
    valid = [
        str(write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": x} for x in rows])) for name, rows in sources.items()
    ]
    result = command("train", base(), UNCHANGED, {"data": {"valid": valid}, "train": {"eval_iters": 2}}, into(tmp_path))
    low, high = (token_losses(reference, {"input_ids": x, "labels": x})[0].mean().item() for x in (easy, hard))
    (row,) = read_metrics(tmp_path)
    assert high > low + 1
    assert row["valid_lm_loss/sorted"] == pytest.approx((low + high) / 2, rel=1e-5)
    assert row["valid_lm_loss"] == pytest.approx((44 * low + 40 * high) / 84, rel=1e-5)
    assert "reads 8 of the 80 sequences of sorted" in result.succeeded().out


def test_a_drafter_on_a_frozen_model_follows_the_model_and_not_the_labels(base):
    assert make_run(base(), {"train": {"trainable": "mtp"}}).drafter.loss == "kl"
    assert make_run(base(), DFLASH).drafter.loss == "kl"
    assert make_run(base(), {"train": {"trainable": "mtp"}, "mtp": {"loss": "ce"}}).drafter.loss == "cross_entropy"
    for trainable in ("all", "lora"):
        assert make_run(base(), {"train": {"trainable": trainable}}).drafter.loss == "cross_entropy"


@pytest.mark.parametrize(
    ("published", "warpers", "tp"),
    [
        ({"temperature": 0.6, "top_k": 20, "top_p": 0.9}, [TopKLogitsWarper(20), TopPLogitsWarper(0.9)], 2),
        ({"top_p": 0.7, "min_p": 0.3}, [TopPLogitsWarper(0.7), MinPLogitsWarper(0.3)], 2),
        ({"temperature": 0.5}, [], 1),
        pytest.param({"top_k": 60}, [TopKLogitsWarper(60)], 2, marks=pytest.mark.gpu),
    ],
    ids=["top-k", "top-p", "temperature", "gpu"],
)
def test_logged_acceptance_follows_the_models_generation_config(base, model_folder, tmp_path, published, warpers, tp):
    model = shutil.copytree(model_folder(vocab_size=97), tmp_path / "model")  # TP pads this vocabulary.
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, **published}))
    ids = torch.arange(20) * 7 % 96
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids.tolist()}])
    run = merged(base(), UNCHANGED, {"model": {"path": str(model)}, "data": {"valid": str(rows)}}, parallel(tp=tp))
    command("train", run, into(tmp_path / "run")).succeeded()
    own, head = (logits[0].detach() for logits in Reference(model).logits(ids[None]))
    tempered = TemperatureLogitsWarper(published.get("temperature", 1.0))
    scores = tempered(None, own[1:19])
    for warper in warpers:
        scores = warper(None, scores)
    p, q = scores.softmax(-1), tempered(None, head[:18]).softmax(-1)
    (row,) = read_metrics(tmp_path / "run")
    assert row["valid_mtp_step1_acceptance"] == pytest.approx(p.minimum(q).sum(-1).mean().item(), abs=1e-5)
    of_likeliest = p.gather(1, q.argmax(-1, keepdim=True)).mean().item()
    assert row["valid_mtp_step1_greedy_draft_acceptance"] == pytest.approx(of_likeliest, abs=1e-5)
