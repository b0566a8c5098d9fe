"""A third drafter, written here, trains, is planned and exports with no edit to the package."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support.commands import command, into, read_metrics
from tests.support.compare import assert_close
from tests.support.reference import Reference
from tests.support.scenarios import parallel
from tests.support.toy_drafter import HEADS, register_toy

TOY = {"train": {"trainable": "toy", "train_iters": 0}, "toy": {"layer": 1}, "data": {"valid": None}}
RATE, EPS = 1e-2, 1e-2


def run(name, *documents, ranks=1, **options):
    return command(name, *documents, ranks=ranks, prepare=register_toy, **options).succeeded()


def test_a_toy_trains_as_it_would_on_transformers_states_and_exports(base, model_folder, rows, tmp_path):
    run("train", base(), TOY, into(tmp_path / "new", export=True))
    first = load_file(tmp_path / "new" / "toy" / "model.safetensors")
    own = {"toy": {"layer": None, "path": str(tmp_path / "new" / "toy")}, "train": {"train_iters": 1}}
    own["optimizer"] = {"lr": RATE, "adam_eps": EPS, "weight_decay": 0, "clip_grad": 0}
    run("train", base(), TOY, own, parallel("Et|ttt|m|L", tp=2), into(tmp_path / "run", export=True), ranks=8)

    model, weights = Reference(model_folder()).model, {name: x.clone().requires_grad_() for name, x in first.items()}
    by_head = [[] for _ in range(HEADS)]
    for row in rows[:8]:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"])
        state = model.model(ids, output_hidden_states=True).hidden_states[2][0].detach()
        for head, losses in enumerate(by_head):
            wanted = labels[head + 2 :]
            logits = model.lm_head(F.linear(state, weights[f"{head}.weight"]))[: len(wanted)]
            losses.append(F.cross_entropy(logits, wanted, reduction="none")[wanted != -100])
    (loss := sum(torch.cat(losses).mean() for losses in by_head) / HEADS).backward()
    torch.optim.Adam(weights.values(), RATE, eps=EPS).step()

    assert read_metrics(tmp_path / "run")[0]["toy_loss"] == pytest.approx(loss.item(), rel=1e-5)
    exported = load_file(tmp_path / "run" / "toy" / "model.safetensors")
    assert_close(*({name: each[name].detach() - first[name] for name in first} for each in (exported, weights)), 1e-3)
    assert json.loads((tmp_path / "run" / "toy" / "config.json").read_text())["layer"] == 1


def test_a_toy_is_planned_and_checked(base):
    cluster = {"cluster": {"device": "h100", "world_size": 2}, "parallel": {"pipeline_model_parallel_size": 2}}
    planned = run("plan", base(), TOY, cluster, arguments=["--json"])
    assert "m" in json.loads(planned.out)["layout"]
    assert "the Toy drafter's time" in planned.err
    checked = json.loads(run("check", base(), TOY, cluster, arguments=["--json"]).out)
    assert checked["parameters"]["toy"] == HEADS * 32 * 32
