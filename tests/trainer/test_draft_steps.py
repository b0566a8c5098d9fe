"""`mtp.num_steps` above 1, and `mtp.loss`, against transformers' head run a row at a time as it is served."""

from collections import defaultdict
from statistics import fmean

import pytest
import torch

from harness.commands import command, into, read_safetensors
from harness.compare import assemble, assert_close, assert_same_training, with_hugging_face_names
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, train
from harness.tiny import ragged_rows, write_rows
from mcore_qwen35.pipeline.acceptance import training_stride
from mcore_qwen35.weights.hf.table import Naming, weight_table

STEPS = {"mtp": {"num_steps": 3, "step_weights": [4, 2, 1]}}
KL = {"mtp": {"loss": "kl"}}
TV = {"mtp": {"loss": "tv"}}
OWN_LOSS = {"mtp": {"loss_stage": "mtp"}}
versions = pytest.mark.versions


def served(reference, rows, loss):
    """The LM's loss and each step's; and each step's agreement, and acceptance with sampled and likeliest drafts."""
    losses, rates = [[] for _ in range(4)], defaultdict(list)
    for row in rows:
        labels = row["labels"]
        model, *drafts = reference.served_logits(torch.tensor(row["input_ids"]), 3)
        losses[0] += [-model[at].log_softmax(-1)[label] for at, label in enumerate(labels[1:]) if label != -100]
        for at in range(len(labels)):
            sampled, greedy, is_unbroken = 1, 1, True
            for step, label in enumerate(labels[at + 2 : at + 5], start=1):
                if label == -100:
                    is_unbroken = False
                    continue
                q, p = drafts[step - 1][at].softmax(-1), model[at + step].detach().softmax(-1)
                sampled, greedy = sampled * torch.minimum(p, q).sum(), greedy * p[q.argmax()]
                kinds = {"cross_entropy": -q[label].log(), "kl": (p * (p / q).log()).sum(), "tv": 1 - sampled}
                losses[step].append(kinds[loss])
                rates[f"mtp_step{step}_agreement"].append(float(q.argmax() == p.argmax()))
                rates[f"mtp_step{step}_acceptance"] += [sampled.item()] * is_unbroken
                rates[f"mtp_step{step}_greedy_draft_acceptance"] += [greedy.item()] * is_unbroken
    return [torch.stack(each).mean() for each in losses], {name: fmean(each) for name, each in rates.items()}


def measure_every_chain():
    from mcore_qwen35.pipeline import acceptance

    acceptance.TRAINING_STRIDE = 1


@pytest.mark.parametrize(
    ("loss", "packing", "tp", "backend"),
    [
        ("cross_entropy", True, 1, "torch"),
        ("kl", False, 1, "torch"),
        ("tv", False, 1, "torch"),
        ("tv", True, 2, "torch"),
        pytest.param("tv", True, 2, "transformer_engine", marks=pytest.mark.te),
    ],
)
def test_losses_gradients_and_acceptance_are_those_of_the_served_head(base, tmp_path, loss, packing, tp, backend):
    rows = [*ragged_rows(3, seed=5, longest=8), {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    path = str(write_rows(tmp_path / "rows.jsonl", rows))
    document = merged(base(), STEPS, {"mtp": {"loss": loss}, "optimizer": {"lr": 0}, "model": {"backend": backend}})
    document["data"] |= {"train": path, "valid": path, "packing": packing, "seq_length": 32}
    document |= {"train": {"global_batch_size": 1 if packing else 4, "micro_batch_size": 1 if packing else 2}}
    document |= parallel(tp=tp) | {"megatron": {"moe_aux_loss_coeff": 0}}
    outcome, run = train(document, steps=1, prepare=measure_every_chain), make_run(document)

    reference = Reference(document["model"]["path"])
    (lm_loss, *losses), rates = served(reference, rows, loss)
    mtp_loss = (4 * losses[0] + 2 * losses[1] + losses[2]) / 7
    names = ["lm_loss", "mtp_loss", "mtp_step1_loss", "mtp_step2_loss", "mtp_step3_loss"]
    expected = [value.item() for value in (lm_loss, mtp_loss, *losses)]
    assert [outcome.metrics[0][name] for name in names] == pytest.approx(expected, rel=1e-5)
    assert {name: outcome.validation[f"valid_{name}"] for name in rates} == pytest.approx(rates, rel=1e-4)
    assert outcome.metrics[0]["mtp_step3_acceptance"] == pytest.approx(rates["mtp_step3_acceptance"], rel=1e-4)
    length = 1 + sum(rates[f"mtp_step{step}_acceptance"] for step in (1, 2, 3))
    assert outcome.metrics[0]["mtp_acceptance_length"] == pytest.approx(length, rel=1e-4)
    named = reference.named_parameters()
    gradients = dict(zip(named, torch.autograd.grad(lm_loss + 0.3 * mtp_loss, list(named.values())), strict=True))
    table = weight_table(run.architecture, Naming.of_tensors(named), mtp=True)
    assert_close(with_hugging_face_names(assemble(outcome.gradients), table), gradients)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"layout": "Etttt|m||L"}, {"megatron": {"recompute_granularity": "full"}}),
        pytest.param({"layout": "Ett|tt|m|L", "pp": 2, "cp": 2}, merged(KL, OWN_LOSS), marks=versions),
        ({"tp": 4}, KL),
        ({"layout": "Ettttm|L", "cp": 2}, merged(TV, OWN_LOSS)),
        pytest.param(
            {"ep": 2, "world": 4},
            {"megatron": {"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]}},
            marks=versions,
        ),
        pytest.param(
            {"layout": "Ettttm|L", "tp": 2},
            merged(OWN_LOSS, {"model": {"backend": "transformer_engine"}}),
            marks=pytest.mark.te,
        ),
    ],
    ids=str,
)
def test_any_arrangement_trains_the_steps_like_one_rank(base, one_rank, sizes, options):
    loss = {"mtp": {"loss": options.get("mtp", {}).get("loss", "cross_entropy")}}
    documents = base(tied=True), STEPS, loss, {"data": {"packing": True}, "train": {"global_batch_size": 4}}
    assert_same_training(train(*documents, parallel(**sizes), options), one_rank(*documents))


@versions
@pytest.mark.parametrize("tokens", [2**19, 2**22, 3 * 2**24])
def test_a_large_batch_is_measured_at_about_4096_places_that_move_through_the_sequence(tokens):
    places = range(0, tokens, training_stride(tokens))
    assert len(places) == pytest.approx(4096, rel=0.01)
    assert len({place % 4096 for place in places}) > 4000


def test_the_heads_router_loss_is_a_mean_over_its_steps(base, one_rank):
    """Summed, it would be about three times one step's."""
    head_only = {"train": {"trainable": "mtp"}}
    one, three = (one_rank(base(), head_only, *steps, steps=1).metrics[0]["router_loss"] for steps in ([], [STEPS]))
    assert three == pytest.approx(one, rel=0.2)


def test_an_export_holds_one_mtp_layer(base, tmp_path):
    command("train", base(), STEPS, {"train": {"train_iters": 1}}, into(tmp_path, export=True)).succeeded()
    source = make_run(base()).source.folder
    assert read_safetensors(tmp_path / "hf").keys() == read_safetensors(source).keys()
