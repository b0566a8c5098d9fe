"""Weights on tokens scale both losses. As in ms-swift, the sum is still divided by the number of targets."""

import random

import pytest
import torch
import torch.nn.functional as F

from harness.compare import assemble, assert_close
from harness.drafters import DFLASH
from harness.reference import Reference
from harness.scenarios import parallel, train
from harness.tiny import write_rows

NO_ROUTER_LOSS = {"megatron": {"moe_aux_loss_coeff": 0}}


def on_rows(tmp_path, rows, **data):
    return {"data": {"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "valid": None, **data}}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [({}, {}), ({"layout": "Etttt|m|L", "cp": 2}, {"mtp": {"loss_stage": "mtp"}, "train": {"micro_batch_size": 2}})],
    ids=["one rank", "m|L, CP2"],
)
@pytest.mark.parametrize("packing", [False, True])
def test_losses_and_gradients_are_those_worked_out_with_transformers(base, tmp_path, sizes, options, packing):
    generator, reference = random.Random(0), Reference(base()["model"]["path"])
    rows = [
        {"input_ids": generator.choices(range(96), k=12), "loss_scale": generator.choices([0, 0.25, 1, 2], k=12)}
        for _ in range(16 if packing else 8)
    ]
    del rows[0]["loss_scale"], rows[-1]["loss_scale"]
    ids = torch.tensor([row["input_ids"] for row in rows])
    weights = torch.tensor([row.get("loss_scale", [1] * 12) for row in rows])
    lm_loss, mtp_loss = (
        (F.cross_entropy(logits[:, : 12 - ahead].mT, ids[:, ahead:], reduction="none") * weights[:, ahead:]).sum()
        / weights[:, ahead:].count_nonzero()
        for ahead, logits in enumerate(reference.logits(ids), start=1)
    )
    (lm_loss + 0.3 * mtp_loss).backward()
    ours = train(base(), NO_ROUTER_LOSS, on_rows(tmp_path, rows, packing=packing), options, parallel(**sizes), steps=1)
    first, named = ours.metrics[0], reference.named_parameters()
    assert [first["lm_loss"], first["mtp_loss"]] == pytest.approx([lm_loss.item(), mtp_loss.item()], rel=1e-5)
    names = {
        "embedding.word_embeddings.weight": "model.embed_tokens.weight",
        "output_layer.weight": "lm_head.weight",
        "mtp.layers.0.eh_proj.weight": "mtp.fc.weight",
    }
    gradients = assemble(ours.gradients)
    assert_close({key: gradients[key] for key in names}, {key: named[name].grad for key, name in names.items()})


def test_a_dflash_slots_loss_has_the_weight_of_its_own_target(base, tmp_path):
    def loss(weights):
        rows = [{"input_ids": list(range(20, 32)), "loss_scale": weights}]
        own = {"train": {"global_batch_size": 1}, "dflash": {"loss": "cross_entropy"}}
        return train(base(), DFLASH, on_rows(tmp_path, rows), own, steps=1).metrics[0]

    # The last token is the only target.
    half, whole = (loss([0] * 11 + [weight])["dflash_loss"] for weight in (0.5, 1))
    assert half == pytest.approx(whole / 2) and whole > 1
