"""`mtp.loss_stage: mtp` changes where the head's loss is taken, and nothing else."""

import pytest

from harness.commands import command, into, read_checkpoint, read_safetensors
from harness.compare import assert_close, assert_same_training
from harness.scenarios import parallel, train
from mcore_qwen35 import Layout, Placement
from mcore_qwen35.layout.placement import EMBEDDING, HIDDEN, OUTPUT

OWN_LOSS = {"mtp": {"loss_stage": "mtp"}}
versions = pytest.mark.versions


def test_one_hidden_state_crosses_and_the_projection_is_copied_only_where_it_is_untied():
    untied, tied = (Placement(Layout.parse("Ett|m||L"), tied, mtp_loss_stage="mtp") for tied in (False, True))
    assert [stage.sends for stage in untied.stages] == [(HIDDEN,)] * 3 + [()]
    held = [
        {key: [(copy.stage.index, copy.parameter) for copy in copies] for key, copies in placement.replicas.items()}
        for placement in (untied, tied)
    ]
    embeddings = [(0, EMBEDDING), (1, EMBEDDING)]
    assert held == [
        {EMBEDDING: embeddings, OUTPUT: [(3, OUTPUT), (1, OUTPUT)]},
        {EMBEDDING: [*embeddings, (3, OUTPUT)]},
    ]


@pytest.mark.parametrize(
    ("tied", "sizes", "options"),
    [
        (False, {"layout": "Etttt|m||L"}, {}),
        (True, {"layout": "Ett|ttm|L"}, {"megatron": {"recompute_granularity": "full"}}),
        (False, {"layout": "Etttt|mL"}, {}),
        (True, {"layout": "Ett|tt|m|L", "pp": 2}, {}),
        (False, {"layout": "Ettttm|L", "cp": 2}, {}),
        pytest.param(False, {"layout": "Ett|tt|m|L", "pp": 2, "tp": 2, "ep": 2}, {}, marks=versions),
        pytest.param(
            False, {"layout": "Etttt|m|L", "world": 6}, {"ddp": {"overlap_param_gather": True}}, marks=versions
        ),
    ],
    ids=str,
)
def test_trains_like_the_last_stage_on_one_rank(base, one_rank, tied, sizes, options):
    assert_same_training(train(base(tied=tied), OWN_LOSS, parallel(**sizes), options), one_rank(base(tied=tied)))


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"train": {"trainable": "mtp"}}, {"layout": "Etttt|m||L"}),
        ({"train": {"trainable": "mtp"}}, {"layout": "Ett|tt|m|L", "pp": 2}),
        ({"mtp": {"detach": True}}, {"layout": "Ettttm|L", "world": 4}),
    ],
    ids=str,
)
def test_frozen_or_detached_trunk(base, one_rank, options, sizes):
    assert_same_training(train(base(), options, OWN_LOSS, parallel(**sizes)), one_rank(base(), options))


def test_each_resumes_the_others_checkpoint_and_exports_the_same(base, tmp_path):
    for last, stage in enumerate(("mtp", "last", "mtp"), start=1):
        options = {"mtp": {"loss_stage": stage}, "train": {"train_iters": last}}
        command("train", base(), options, parallel("Ettttm|L"), into(tmp_path / "a", export=last == 3)).succeeded()
    command("train", base(), into(tmp_path / "b", export=True)).succeeded()
    assert_close(read_checkpoint(tmp_path / "a"), read_checkpoint(tmp_path / "b"))
    assert_close(read_safetensors(tmp_path / "a" / "hf"), read_safetensors(tmp_path / "b" / "hf"))
