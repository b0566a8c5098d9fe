"""`train.trainable: mtp`"""

import pytest
import torch

from harness.compare import assemble, assert_close, assert_same_training
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel, start_trainer, train

HEAD_ONLY = {"train": {"trainable": "mtp"}}


def test_the_head_gets_the_gradients_of_full_training_and_the_trunk_stays(base, one_rank):
    outcome, full = one_rank(base(tied=True), HEAD_ONLY, {"mtp": {"loss": "cross_entropy"}}), one_rank(base(tied=True))
    assert outcome.metrics[0]["lm_loss"] == pytest.approx(full.metrics[0]["lm_loss"], rel=1e-6)
    assert_close(
        assemble(outcome.gradients), {key: g for key, g in assemble(full.gradients).items() if key.startswith("mtp.")}
    )
    before, after = assemble(one_rank(base(tied=True), steps=0).weights), assemble(outcome.weights)
    assert all(torch.equal(before[key], after[key]) != key.startswith("mtp.") for key in before)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"layout": "Ett|tt|mL"}, {}),
        ({"layout": "Ett|ttm|L"}, {"megatron": {"recompute_granularity": "full"}}),
        ({"layout": "Ett|tt|m|L", "pp": 2}, {"megatron": {"overlap_p2p_comm": True}}),
        pytest.param(
            {"layout": "Ett|tt|m|L", "pp": 2, "ep": 2},
            {"ddp": {"overlap_param_gather": True}},
            marks=pytest.mark.versions,
        ),
    ],
    ids=str,
)
def test_layout_trains_the_head_like_one_rank(base, one_rank, sizes, options):
    assert_same_training(
        train(base(tied=True), HEAD_ONLY, options, parallel(**sizes)), one_rank(base(tied=True), HEAD_ONLY)
    )


def what_is_kept(document):
    from mcore_qwen35.compat.optimizer_state import owned_states

    (trainer, data), saved = start_trainer(document), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        trainer.step(data.train)
    gradients = [held for held in trainer.parameters if hasattr(held.parameter, "main_grad")]
    return bool(saved), bool(gradients), bool(list(owned_states(trainer.optimizer)))


def test_frozen_stages_keep_no_activations_gradients_or_optimizer_state(base):
    kept = on_ranks(3, what_is_kept, merged(base(), HEAD_ONLY, parallel("Ett|tt|mL")))
    assert kept == [(False, False, False), (False, False, False), (True, True, True)]
