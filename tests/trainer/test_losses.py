"""What the losses may not depend on, and which tokens they count."""

import math

import pytest
import torch

from harness.compare import assemble, assert_close
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import merged, parallel, start_trainer, train
from harness.tiny import write_rows

NO_ROUTER_LOSS = {"megatron": {"moe_aux_loss_coeff": 0}}
IDS = list(range(20, 32))


def on_rows(tmp_path, rows):
    data = {"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "valid": None}
    return {"data": data, "train": {"global_batch_size": len(rows)}}


def assert_same_first_step(actual, expected):
    for name in ("lm_loss", "mtp_loss", "router_loss", "grad_norm"):
        assert actual.metrics[0][name] == pytest.approx(expected.metrics[0][name], rel=1e-5)
    assert_close(assemble(actual.gradients), assemble(expected.gradients))


def test_micro_batch_size_changes_nothing(base, one_rank):
    """Megatron's own MTP loss divides by each micro-batch's number of tokens."""
    whole = train(base(), NO_ROUTER_LOSS, {"train": {"micro_batch_size": 8}}, steps=1)
    assert_same_first_step(one_rank(base(), NO_ROUTER_LOSS, steps=1), whole)


def test_padding_changes_nothing_even_in_the_router_loss(base, one_rank):
    assert_same_first_step(train(base(), {"data": {"seq_length": 70}}, steps=1), one_rank(base()))


@pytest.mark.parametrize("supervised", [range(8, 12), [5], [1], [11]], ids=str)
def test_a_label_is_the_target_of_the_token_before_it_and_of_the_head_two_before(base, tmp_path, supervised):
    labels = [token if at in supervised else -100 for at, token in enumerate(IDS)]
    first = train(base(), on_rows(tmp_path, [{"input_ids": IDS, "labels": labels}]), steps=1).metrics[0]
    with torch.no_grad():
        lm, mtp = (
            logits[0].log_softmax(-1) for logits in Reference(base()["model"]["path"]).logits(torch.tensor([IDS]))
        )
    drafted = [-mtp[at - 2, IDS[at]].item() for at in supervised if at >= 2]
    assert first["lm_loss"] == pytest.approx(
        -sum(lm[at - 1, IDS[at]].item() for at in supervised) / len(supervised), rel=1e-5
    )
    assert first["mtp_loss"] == pytest.approx(sum(drafted) / max(1, len(drafted)), rel=1e-5)


def test_a_step_with_nothing_supervised_or_one_token_is_finite(base, tmp_path):
    rows = [{"input_ids": IDS, "labels": [-100] * 12}, {"input_ids": [7]}, {"input_ids": IDS}]
    outcome = train(base(), on_rows(tmp_path, rows), {"train": {"global_batch_size": 1}}, parallel("Etttt|m|L"))
    assert [(row["lm_loss"], row["supervised_tokens"]) for row in outcome.metrics[:2]] == [(0, 0), (0, 0)]
    assert all(
        math.isfinite(value) for row in outcome.metrics for name, value in row.items() if "acceptance" not in name
    )


def test_router_loss_is_the_switch_loss_summed_over_layers_and_the_head(base, tmp_path):
    reference, logits = Reference(base()["model"]["path"]), []
    for module in (*reference.model.modules(), *reference.head.layers.modules()):
        if type(module).__name__.endswith("TopKRouter"):
            module.register_forward_hook(lambda module, inputs, outputs: logits.append(outputs[0]))
    lm_loss, mtp_loss = reference.losses([{"input_ids": IDS}])
    shares = [torch.bincount(x.topk(3).indices.flatten(), minlength=8) / (3 * len(x)) for x in logits]
    router_loss = sum(8 * (share * x.softmax(-1).mean(0)).sum() for share, x in zip(shares, logits, strict=True))
    (lm_loss + 0.3 * mtp_loss + 0.5 * router_loss).backward()
    outcome = train(
        base(), on_rows(tmp_path, [{"input_ids": IDS}] * 2), {"megatron": {"moe_aux_loss_coeff": 0.5}}, steps=1
    )
    assert outcome.metrics[0]["router_loss"] == pytest.approx(router_loss.item(), rel=1e-5)
    ours = {"router": assemble(outcome.gradients)["decoder.layers.1.mlp.router.weight"]}
    assert_close(ours, {"router": reference.model.model.layers[1].mlp.gate.weight.grad})


def learning_rates(document):
    trainer, _ = start_trainer(document)
    rates = []
    for _ in range(10):
        rates.append(trainer.optimizer.param_groups[0]["lr"])
        trainer.schedule.step(1)
    return rates


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [
        ({}, [1] * 8),
        ({"lr_decay_style": "linear"}, [1 - step / 8 for step in range(8)]),
        ({"lr_decay_style": "cosine", "min_lr": 0.2}, [0.6 + 0.4 * math.cos(math.pi * step / 8) for step in range(8)]),
        ({"lr_decay_style": "inverse-square-root"}, [(2 / step) ** 0.5 for step in range(2, 10)]),
        (
            {"lr_decay_style": "wsd", "lr_wsd_decay_iters": 4, "lr_wsd_decay_style": "linear"},
            [1] * 5 + [0.75, 0.5, 0.25],
        ),
    ],
    ids=["constant", "linear", "cosine", "inverse-square-root", "WSD"],
)
def test_learning_rate_schedules(base, schedule, after_warm_up):
    document = merged(base(), {"train": {"train_iters": 10}, "optimizer": {"lr": 1, "lr_warmup_iters": 2, **schedule}})
    assert on_one_rank(learning_rates, document) == pytest.approx([0, 0.5, *after_warm_up])
