"""Any valid layout trains exactly like one rank: losses, router loss, gradients, and weights after three steps."""

import pytest

from harness.compare import assemble, assert_close, assert_same_training, relative_error
from harness.scenarios import merged, parallel, train
from harness.tiny import ATTENTION, GDN
from mcore_qwen35.layout.placement import EMBEDDING

versions = pytest.mark.versions
LAYOUTS = [
    ("Ett|tt|mL", 3),
    pytest.param("Ett|tt|m|L", 4, marks=versions),
    ("Ett|ttm|L", 3),
    ("E|tttt|m|L", 4),
    ("Ett||tt|mL", 4),
    pytest.param("Etttt||m||L", 5, marks=versions),
    ("Ettttm|L", 2),
    ("Etttt|m|L", 3),
    ("Et|t|t|t|m|L", 3),
    ("E||tt||tt||m|L", 4),
    # The head is in rank 0's second chunk, so that rank holds two copies of the embedding.
    pytest.param("Ett|tt|m|L", 2, marks=versions),
]


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("layout", "pp"), LAYOUTS)
def test_layout_trains_like_one_rank(base, one_rank, layout, pp, tied):
    assert_same_training(train(base(tied=tied), parallel(layout, pp)), one_rank(base(tied=tied)))


@pytest.mark.parametrize(("layout", "pp"), [("E(|tt)*2,|mL", 2), ("Ett|tt|m|L", 4)])
def test_dense_tied_model_trains_like_one_rank(base, one_rank, layout, pp):
    document = base(moe=False, tied=True)
    assert_same_training(train(document, parallel(layout, pp)), one_rank(document))


@pytest.mark.parametrize(("layout", "pp"), [("E(|tt)*3,|mL", 5), ("E(|tt)*3,||mL", 2), ("E(|tt)*3,|m|L", 3)])
def test_model_that_ends_on_gdn_trains_like_one_rank(base, one_rank, layout, pp):
    # Five GDN layers magnify rounding, and at the usual rate it would soon decide a router's choice.
    document = merged(base(layers=(GDN, GDN, GDN, ATTENTION, GDN, GDN)), {"optimizer": {"lr": 1e-3}})
    assert_same_training(train(document, parallel(layout, pp)), one_rank(document))


def test_even_split_trains_like_one_rank(base, one_rank):
    assert_same_training(train(base(), parallel(pp=3)), one_rank(base()))


@pytest.mark.parametrize(("layout", "pp"), [("Ett|tt|L", 3), ("E|tttt||L", 2)])
def test_layout_without_the_head_trains_like_one_rank(base, one_rank, layout, pp):
    documents = base(tied=True), {"mtp": {"num_steps": 0}}
    outcome = train(*documents, parallel(layout, pp))
    assert outcome.metrics[0]["mtp_loss"] is None
    assert_same_training(outcome, one_rank(*documents))


@versions
@pytest.mark.parametrize("microbatches", [3, 5, 7])
def test_interleaving_takes_micro_batches_that_are_no_multiple_of_pp(base, one_rank, microbatches):
    documents = base(), {"train": {"global_batch_size": microbatches}}
    assert_same_training(train(*documents, parallel("Et|t|t|t|m|L", 3)), one_rank(*documents))


@pytest.mark.parametrize("options", [{"overlap_p2p_comm": True}, {"microbatch_group_size_per_vp_stage": 3}], ids=str)
def test_interleaved_transfers_with_other_settings(base, one_rank, options):
    assert_same_training(train(base(), parallel("Ett|tt|m|L", 2), {"megatron": options}), one_rank(base()))


def test_fewer_micro_batches_than_stages(base, one_rank):
    documents = base(), {"train": {"global_batch_size": 1}}
    assert_same_training(train(*documents, parallel("Ett|tt|m|L")), one_rank(*documents))


def test_random_weights_are_the_same_in_any_layout_and_parallel_size(base, one_rank):
    documents = base(tied=True), {"model": {"init": "random"}}
    spread = train(*documents, parallel("Ett|tt|m|L", 2, tp=2, ep=2), steps=0)
    alone = assemble(one_rank(*documents, steps=0).weights)
    assert_close(assemble(spread.weights), alone, tolerance=0)
    assert alone["embedding.word_embeddings.weight"].std() == pytest.approx(0.02, rel=0.05)
    experts = alone["decoder.layers.0.mlp.experts.experts.linear_fc1.weight"]
    assert len(experts.flatten(1).unique(dim=0)) == len(experts)


@versions
def test_bf16_trains_like_one_rank_to_the_bit_and_near_fp32(base, one_rank):
    documents = base(), {"model": {"dtype": "bfloat16"}}
    outcome, alone = train(*documents, parallel("Ett|tt|m|L")), one_rank(*documents)
    assert outcome.metrics[0]["lm_loss"] == alone.metrics[0]["lm_loss"]
    ours, theirs = assemble(outcome.gradients), assemble(alone.gradients)
    # On one rank autograd adds the embedding's two gradients in bf16; on two stages they are added in fp32.
    assert relative_error(ours.pop(EMBEDDING), theirs.pop(EMBEDDING)) < 2**-8
    assert_close(ours, theirs, tolerance=0)
    for ours, exact in zip(outcome.metrics, one_rank(base()).metrics, strict=True):
        assert (ours["lm_loss"], ours["mtp_loss"]) == pytest.approx((exact["lm_loss"], exact["mtp_loss"]), rel=2**-7)
