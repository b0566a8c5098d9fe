"""What crosses the boundaries between stages."""

import pytest
import torch

from harness.compare import relative_error
from harness.drafters import DFLASH
from harness.pictures import pictured_rows, write_seeing_model
from harness.ranks import on_ranks
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, start_trainer
from harness.tiny import ATTENTION, GDN, SEQ, ragged_rows, write_rows
from mcore_qwen35.layout import Layout, Placement

SIX_LAYERS = (GDN, ATTENTION, GDN, GDN, ATTENTION, GDN)


def test_a_stage_adds_its_layers_outputs_and_the_drafter_takes_them_off():
    stages = Placement(
        Layout.parse("Ett|t|tt|m|L"), frozen_trunk=True, standalone_drafter="DFlash", target_layers=(4, 0, 3)
    ).stages
    assert [stage.sends[1:] for stage in stages] == [("layer_0",)] * 2 + [("layer_0", "layer_3", "layer_4"), (), ()]
    assert [stage.runs_backward for stage in stages] == [False, False, False, True, False]


def test_image_embeddings_go_only_as_far_as_an_mtp_head():
    def carried(layout, **options):
        return ["image_embeddings" in stage.sends for stage in Placement(Layout.parse(layout), **options).stages]

    assert carried("Et|t|m|L", vision=True) == [True, True, False, False]
    assert not any(
        carried("Et|t|L", vision=True)
        + carried("Et|t|mL", vision=True, standalone_drafter="DFlash", target_layers=(0,))
    )


def read_by_the_drafter(document):
    """On the drafter's ranks: their share of the sequence, and what `fc` read of each micro-batch."""
    (trainer, data), read = start_trainer(document), []
    for stage in (stage for stage in trainer.stages if stage.plan.standalone_drafter):
        stage.dflash.fc.register_forward_pre_hook(lambda module, arguments: read.append(arguments[0].clone()))
    trainer.step(data.train)
    return read and (
        trainer.groups.cp.rank() * trainer.groups.tp.size() + trainer.groups.tp.rank(),
        torch.cat(read, dim=1),
    )


@pytest.mark.parametrize(
    ("sizes", "megatron"),
    [
        ({}, {}),
        ({"layout": "Ett|tt|tt|mL"}, {}),
        ({"layout": "E|ttt||tttm|L"}, {"recompute_granularity": "full"}),
        pytest.param({"layout": "Et|tt|t|tt|m|L", "pp": 2}, {}, marks=pytest.mark.versions),
        ({"layout": "Ett|tt|tt|mL", "pp": 2, "tp": 2, "cp": 2}, {"overlap_p2p_comm": True}),
    ],
    ids=str,
)
def test_relayed_states_are_transformers_hidden_states(base, model_folder, tmp_path, sizes, megatron):
    rows, layers = [row for row in ragged_rows(20) if len(row["input_ids"]) == SEQ][:4], [0, 3, 4, 5]
    own = {"data": {"train": str(write_rows(tmp_path / "rows.jsonl", rows))}, "megatron": megatron}
    own |= {"dflash": {"target_layer_ids": layers[::-1], "block_size": 3}, "train": {"global_batch_size": 4}}
    document = merged(base(layers=SIX_LAYERS), DFLASH, own, parallel(**sizes))
    shares = dict(filter(None, on_ranks(make_run(document).sizes.world, read_by_the_drafter, document)))
    ours = torch.cat([shares[share] for share in sorted(shares)]).transpose(0, 1)

    model = Reference(model_folder(layers=SIX_LAYERS)).model.model
    model.norm = torch.nn.Identity()  # transformers' last entry is otherwise normed
    theirs = model(torch.tensor([row["input_ids"] for row in rows]), output_hidden_states=True).hidden_states
    for found, layer in zip(ours.chunk(len(layers), dim=-1), layers, strict=True):
        assert relative_error(found, theirs[layer + 1].detach()) < 1e-5


def elements_sent(document):
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    (trainer, data), sent, communicate = start_trainer(document), [], P2PCommunicator._communicate

    def counting(self, **arguments):
        sent.extend(x.numel() for x in (arguments["tensor_send_next"], arguments["tensor_send_prev"]) if x is not None)
        return communicate(self, **arguments)

    P2PCommunicator._communicate = counting
    trainer.step(data.train)
    return sum(sent)


@pytest.mark.parametrize(("chosen", "image_rows"), [([1, 2], 0), ([0, 1], 6)])
def test_only_the_rows_of_images_are_sent_besides_the_hidden_states(base, tmp_path, chosen, image_rows):
    rows = pictured_rows(tmp_path)
    own = {"model": {"path": str(write_seeing_model(tmp_path / "model"))}, "train": {"global_batch_size": 2}}
    own["data"] = {"train": str(write_rows(tmp_path / "rows.jsonl", [rows[at] for at in chosen])), "valid": None}
    sent = sum(on_ranks(3, elements_sent, merged(base(), own, parallel("Etttt|m|L"))))
    # Each way, for each of two micro-batches: one hidden state into m, and two out of it.
    assert sent == 2 * (2 * 3 * SEQ + image_rows) * 32
