"""`mtp.num_steps` above 1, and `mtp.loss: kl`, against transformers' head run a row at a time as it is served."""

import pytest
import torch
import torch.nn.functional as F

from mcore_qwen35.hf.table import Naming, weight_table
from tests.support.commands import command, into, read_safetensors
from tests.support.compare import assemble, assert_close, assert_same_training, with_hugging_face_names
from tests.support.reference import Reference
from tests.support.scenarios import make_run, merged, parallel, train
from tests.support.tiny import ragged_rows, write_rows

STEPS = {"mtp": {"num_steps": 3, "step_weights": [4, 2, 1]}}
KL = {"mtp": {"loss": "kl"}}
OWN_LOSS = {"mtp": {"loss_stage": "mtp"}}
versions = pytest.mark.versions


def served(reference, rows, loss):
    """The LM's loss and each step's, and how often each step picks the model's own token."""
    sums, agreed, counts = [0] * 4, [0] * 4, [0] * 4
    for row in rows:
        labels = torch.tensor(row["labels"])
        model, *drafts = reference.served_logits(torch.tensor(row["input_ids"]), 3)
        for step, logits in enumerate([model, *drafts]):
            kept = (labels[step + 1 :] != -100).nonzero()[:, 0]
            student, teacher = logits[kept].log_softmax(-1), model[kept + step].detach().log_softmax(-1)
            if step and loss == "kl":
                sums[step] += F.kl_div(student, teacher, reduction="sum", log_target=True)
            else:
                sums[step] += F.nll_loss(student, labels[kept + step + 1], reduction="sum")
            agreed[step] += int((student.argmax(-1) == teacher.argmax(-1)).sum())
            counts[step] += len(kept)
    return ([total / count for total, count in zip(totals, counts, strict=True)] for totals in (sums, agreed))


@pytest.mark.parametrize(("loss", "packing"), [("cross_entropy", True), ("kl", False)])
def test_losses_gradients_and_agreement_are_those_of_the_served_head(base, tmp_path, loss, packing):
    rows = [*ragged_rows(3, seed=5, longest=8), {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    path = str(write_rows(tmp_path / "rows.jsonl", rows))
    document = merged(base(), STEPS, {"mtp": {"loss": loss}, "optimizer": {"lr": 0}})
    document["data"] |= {"train": path, "valid": path, "packing": packing, "seq_length": 32}
    document |= {"train": {"global_batch_size": 1 if packing else 4, "micro_batch_size": 1 if packing else 2}}
    outcome, run = train(document, {"megatron": {"moe_aux_loss_coeff": 0}}, steps=1), make_run(document)

    reference = Reference(document["model"]["path"])
    (lm_loss, *losses), (_, *agreed) = served(reference, rows, loss)
    mtp_loss = (4 * losses[0] + 2 * losses[1] + losses[2]) / 7
    names = ["lm_loss", "mtp_loss", "mtp_step1_loss", "mtp_step2_loss", "mtp_step3_loss"]
    expected = [value.item() for value in (lm_loss, mtp_loss, *losses)]
    assert [outcome.metrics[0][name] for name in names] == pytest.approx(expected, rel=1e-5)
    assert [outcome.validation[f"valid_mtp_step{step}_agreement"] for step in (1, 2, 3)] == pytest.approx(agreed)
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
def test_the_heads_router_loss_is_a_mean_over_its_steps(base, one_rank):
    """Summed, it would be about three times one step's."""
    head_only = {"train": {"trainable": "mtp"}}
    one, three = (one_rank(base(), head_only, *steps, steps=1).metrics[0]["router_loss"] for steps in ([], [STEPS]))
    assert three == pytest.approx(one, rel=0.2)


def test_an_export_holds_one_mtp_layer(base, tmp_path):
    command("train", base(), STEPS, {"train": {"train_iters": 1}}, into(tmp_path, export=True)).succeeded()
    source = make_run(base()).source.folder
    assert read_safetensors(tmp_path / "hf").keys() == read_safetensors(source).keys()
