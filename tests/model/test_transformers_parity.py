"""Logits, losses, gradients and optimizer steps against transformers, in fp32."""

import pytest
import torch

from harness.compare import assemble, assert_close, relative_error, with_hugging_face_names
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import make_run, merged, our_logits, parallel, train
from harness.tiny import ATTENTION, GDN, ragged_rows, write_rows
from mcore_qwen35.weights.hf.table import Naming, weight_table

NO_ROUTER_LOSS = {"megatron": {"moe_aux_loss_coeff": 0}}
MODELS = {
    "moe": {},
    "moe-tied": {"tied": True},
    "dense": {"moe": False},
    "dense-tied": {"moe": False, "tied": True},
    "ends-on-gdn": {"layers": (GDN, ATTENTION, GDN, GDN)},
}
BACKENDS = [pytest.param("torch", marks=pytest.mark.versions), pytest.param("transformer_engine", marks=pytest.mark.te)]


def named(parts, document):
    run = make_run(document)
    table = weight_table(run.architecture, Naming.of_tensors(Reference(run.source.folder).named_parameters()), True)
    return with_hugging_face_names(assemble(parts), table)


def assert_equals_transformers(outcome, document, rows):
    lm_loss, mtp_loss, gradients = Reference(document["model"]["path"]).gradients(rows, mtp_factor=0.3)
    first = outcome.metrics[0]
    assert (first["lm_loss"], first["mtp_loss"]) == pytest.approx((lm_loss, mtp_loss), rel=1e-5)
    assert_close(named(outcome.gradients, document), gradients)
    assert first["grad_norm"] == pytest.approx(
        float(torch.cat([g.flatten() for g in gradients.values()]).norm()), rel=1e-4
    )
    assert first["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert first["supervised_tokens"] == sum(label != -100 for row in rows for label in row["labels"][1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", MODELS)
def test_logits_equal_transformers(base, tmp_path, model, backend):
    ids = torch.randint(96, (2, 150), generator=torch.Generator().manual_seed(0))
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in ids.tolist()])
    sizes = {"data": {"train": str(path), "seq_length": 150}, "train": {"micro_batch_size": 2, "global_batch_size": 2}}
    document = merged(base(**MODELS[model]), sizes, {"model": {"backend": backend}})
    logits, mtp_logits = on_one_rank(our_logits, document)
    with torch.no_grad():
        expected, mtp_expected = Reference(document["model"]["path"]).logits(ids)
    assert relative_error(logits, expected) < 1e-4
    assert relative_error(mtp_logits[:, :-1], mtp_expected) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", MODELS)
def test_losses_and_gradients_equal_transformers_with_ragged_masks(base, rows, model, backend):
    document = merged(
        base(**MODELS[model]), NO_ROUTER_LOSS, {"model": {"backend": backend}, "train": {"micro_batch_size": 2}}
    )
    assert_equals_transformers(train(document, steps=1), document, rows[:8])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "sizes", [{"layout": "Etttt|m|L"}, {"layout": "Ett|tt|mL", "tp": 2, "ep": 2}, {"cp": 2, "tp": 2}], ids=str
)
def test_packed_documents_on_several_ranks_equal_transformers_run_apart(base, tmp_path, sizes, backend):
    lengths = [3, 5, 1, 70, 1, 2, 64, 14, 30, 50, 10]  # two packs of 80, then one of 80 and one with padding
    rows = [
        next(row for seed in range(99) for row in ragged_rows(1, seed + n, n) if len(row["input_ids"]) == n)
        for n in lengths
    ]
    data = {"train": str(write_rows(tmp_path / "rows.jsonl", rows)), "seq_length": 80, "packing": True}
    changes = {"data": data, "train": {"micro_batch_size": 2, "global_batch_size": 4}, "model": {"backend": backend}}
    document = merged(base(), NO_ROUTER_LOSS, changes, parallel(**sizes))
    assert_equals_transformers(train(document, steps=1), document, rows)


def test_three_steps_equal_torch_adamw_with_warm_up_and_clipping(base, rows):
    schedule = {"lr_warmup_iters": 2, "lr_warmup_init": 2e-3, "lr_decay_style": "linear"}
    document = merged(base(tied=True), NO_ROUTER_LOSS, {"optimizer": schedule}, parallel("Ett|tt|m|L"))
    reference = Reference(document["model"]["path"])
    weights = reference.named_parameters()
    groups = [
        {"params": [w for w in weights.values() if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    adam, outcome = torch.optim.AdamW(groups, eps=1e-3), train(document)
    for step, lr in enumerate([2e-3, 6e-3, 1e-2]):
        lm_loss, mtp_loss = reference.losses(rows[8 * step : 8 * step + 8])
        adam.zero_grad()
        (lm_loss + 0.3 * mtp_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        assert norm > 0.5
        for group in adam.param_groups:
            group["lr"] = lr
        adam.step()
        ours = [outcome.metrics[step][name] for name in ("lm_loss", "mtp_loss", "grad_norm", "lr")]
        assert ours == pytest.approx([lm_loss.item(), mtp_loss.item(), norm.item(), lr], rel=1e-4)
    assert_close(named(outcome.weights, document), {name: weight.detach() for name, weight in weights.items()})
    with torch.no_grad():
        assert [outcome.validation[f"valid_{name}_loss"] for name in ("lm", "mtp")] == pytest.approx(
            [loss.item() for loss in reference.losses(rows[:5])], rel=1e-4
        )
