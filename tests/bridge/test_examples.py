"""The two example loops, held against transformers."""

import pytest
import torch
import torch.nn.functional as F

from harness import host
from harness.commands import assert_identical, read_safetensors
from harness.compare import assert_close
from harness.ranks import on_ranks
from harness.reference import Reference
from harness.tiny import ATTENTION, GDN, SEQ, random_tensors, text_config, write_checkpoint, write_rows

RATE, EPS, MTP_FACTOR = 1e-2, 1e-2, 0.1
TP, EP, CP = {"tp": 2}, {"ep": 2}, {"cp": 2}


def own_loop(*words):
    return host.exported(*host.run_example("own_loop.py", *words))


def after_a_step(folder, rows):
    """With `calculate_per_token_loss`, both sums are divided by the number of the model's labels."""
    reference = Reference(folder)
    losses = [host.token_losses(reference, row) for row in rows]
    count = sum(label != -100 for row in rows for label in row["labels"][1:])
    (sum(own.sum() + MTP_FACTOR * head.sum() for own, head in losses) / count).backward()
    weights = reference.named_parameters()
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
    torch.optim.AdamW(weights.values(), RATE, eps=EPS, weight_decay=0).step()
    return before, {name: weight.detach() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("layout", "tied", "ranks", "sizes"),
    [
        ("Etttt|mL", False, 8, {"pp": 2} | TP | CP | EP),
        ("Etttt|mL", True, 4, {"pp": 2} | EP),
        pytest.param("Etttt|m|L", False, 6, {"pp": 3} | CP, marks=pytest.mark.versions),
        ("Etttt|m|L", True, 6, {"pp": 3} | TP),
        pytest.param("Ett|tt|m|L", False, 4, {"pp": 2, "vp": 2} | TP, marks=pytest.mark.versions),
        ("Ett|tt|m|L", True, 4, {"pp": 2, "vp": 2} | CP | EP),
        pytest.param("Et|t|tt|mL", True, 2, {"pp": 2, "vp": 2}, marks=[pytest.mark.gpu, pytest.mark.versions]),
    ],
    ids=str,
)
def test_a_step_of_stock_parts_moves_the_weights_as_transformers_does(
    model_folder, rows, tmp_path, layout, tied, ranks, sizes
):
    folder, dp = model_folder(tied=tied), ranks // (sizes["pp"] * sizes.get("tp", 1) * sizes.get("cp", 1))
    options = sizes | {"layout": layout, "dtype": "float32", "seq-length": SEQ, "microbatches": 4 // dp, "steps": 1}
    options |= {"lr": RATE, "adam-eps": EPS, "router-loss": 0}
    words = [folder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "hf"]
    by_rank = on_ranks(ranks, own_loop, *words, *(f"--{name}={value}" for name, value in options.items()))
    before, after = after_a_step(folder, rows[:4])
    assert_close(by_rank[0], after, 1e-5)
    # A step is small beside its weight, so fp32 holds fewer of its digits.
    assert_close(*({name: each[name] - before[name] for name in each} for each in (by_rank[0], after)), 2e-3)
    for weights in (*by_rank[1:], read_safetensors(tmp_path / "hf")):
        assert_identical(weights, by_rank[0])


def dpo(*words):
    bridge, chunks, losses = host.run_example("dpo.py", *words)
    return losses, host.gradients_of(bridge, chunks)


def test_dpo_with_an_mtp_only_stage_has_transformers_loss_and_gradients(model_folder, rows, tmp_path):
    layers, beta = (GDN, ATTENTION, GDN, GDN, GDN, ATTENTION), 0.1
    config, ids = text_config(layers=layers), [token for row in rows for token in row["input_ids"]]
    policy, frozen = (
        model_folder(layers=layers),
        write_checkpoint(tmp_path / "frozen", config, random_tensors(config, 1)),
    )
    pairs = [{"prompt": ids[:n], "chosen": ids[9 * n : 11 * n], "rejected": ids[50 : 58 - n]} for n in (2, 5, 3)]
    words = [policy, write_rows(tmp_path / "pairs.jsonl", pairs), tmp_path / "hf", "--reference", frozen]
    losses, gradients = on_ranks(3, dpo, *words, "--layout=Et*6|m|L", "--dtype=float32")[-1]

    def reply(model, pair, name):
        labels = [-100] * len(pair["prompt"]) + pair[name]
        return host.token_losses(model, {"input_ids": pair["prompt"] + pair[name], "labels": labels})

    reference, other, loss, head_loss = Reference(policy), Reference(frozen), 0, 0
    for pair in pairs:
        chosen, rejected = (
            reply(other, pair, name)[0].sum().detach() - reply(reference, pair, name)[0].sum()
            for name in ("chosen", "rejected")
        )
        loss -= F.logsigmoid(beta * (chosen - rejected)) / len(pairs)
        head_loss += reply(reference, pair, "chosen")[1].sum() / len(pair["chosen"]) / len(pairs)
    assert losses == [pytest.approx(loss.item(), rel=1e-5)]
    weights = reference.named_parameters()
    (MTP_FACTOR * head_loss).backward(inputs=[weights[name] for name in weights if "mtp." in name], retain_graph=True)
    loss.backward()
    assert_close(gradients, {name: weight.grad for name, weight in weights.items()})
    assert len((host.EXAMPLES / "dpo.py").read_text().splitlines()) < 150
