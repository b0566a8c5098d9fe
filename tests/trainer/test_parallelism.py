"""Each kind of parallelism, with MTP-only stages and interleaving, against one rank."""

import functools
import random

import pytest

from harness import scenarios
from harness.compare import assemble, assert_same_training
from harness.scenarios import make_run, merged, parallel
from mcore_qwen35.errors import UserError

versions = pytest.mark.versions
INTERLEAVED = {"layout": "Ett|tt|m|L", "pp": 2}
PACKED = {"data": {"packing": True}, "train": {"micro_batch_size": 2}}
OVERLAP = {"ddp": {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 3000}}
PLAIN_DDP = {"optimizer": {"use_distributed_optimizer": False}, "ddp": {"overlap_grad_reduce": False}}
RECOMPUTE = {
    "full": {"recompute_granularity": "full"},
    "block": {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe", "mlp"]},
}

# The second step shows that the first one's update reached every rank.
train = functools.partial(scenarios.train, steps=2)


@pytest.fixture
def one_rank(one_rank):
    return functools.partial(one_rank, steps=2)


@versions
@pytest.mark.parametrize("sp", [False, True], ids=["no-sp", "sp"])
@pytest.mark.parametrize("tp", [2, 4], ids=["tp2", "tp4-above-kv-heads"])
def test_tensor_parallel_dense(base, one_rank, tp, sp):
    """Without SP, each rank has only its heads' part of the gradient of GDN's output norm."""
    document = base(moe=False, tied=True)
    assert_same_training(train(document, parallel(**INTERLEAVED, tp=tp, sp=sp)), one_rank(document))


@pytest.mark.parametrize(
    "sizes",
    [
        # Experts are whole on both TP ranks here, and each rank routes other tokens to them.
        pytest.param({"tp": 2}, marks=versions),
        {"tp": 2, "etp": 2},
        {"tp": 2, "ep": 2},
        {"tp": 4, "ep": 2},
        {"ep": 2},
        {"etp": 2},
        pytest.param({"tp": 2, "ep": 2, "etp": 2}, marks=versions),
    ],
    ids=str,
)
def test_tensor_and_expert_parallel(base, one_rank, sizes):
    assert_same_training(train(base(), parallel(**INTERLEAVED, **sizes)), one_rank(base()))


@pytest.mark.parametrize("dispatcher", ["allgather", "alltoall"])
@pytest.mark.parametrize("ep", [1, 2])
def test_either_dispatcher(base, one_rank, dispatcher, ep):
    options = {"megatron": {"moe_token_dispatcher_type": dispatcher}}
    assert_same_training(train(base(), options, parallel(ep=ep)), one_rank(base()))


@versions
@pytest.mark.parametrize("packing", [{}, PACKED], ids=["unpacked", "packed"])
@pytest.mark.parametrize(
    "sizes", [{"cp": 2, "layout": "Etttt|m|L"}, {"cp": 4}, {"cp": 2, "tp": 2, "ep": 2, **INTERLEAVED}], ids=str
)
def test_context_parallel(base, one_rank, sizes, packing):
    """Short rows leave the later CP ranks with nothing but padding."""
    assert_same_training(train(base(), packing, parallel(**sizes)), one_rank(base(), packing))


@pytest.mark.parametrize(
    "options",
    [
        {},
        PLAIN_DDP,
        pytest.param(OVERLAP, marks=versions),
        {"ddp": {"num_distributed_optimizer_instances": 2, "overlap_grad_reduce": False}},
        {"ddp": {"overlap_param_gather": True, "align_param_gather": True}},
    ],
    ids=["distributed", "plain", "overlapped", "two-instances", "aligned"],
)
def test_data_parallel(base, one_rank, options):
    document = base(tied=True)
    world = 8 if "num_distributed_optimizer_instances" in options.get("ddp", {}) else 4
    assert_same_training(train(document, options, parallel(**INTERLEAVED, world=world)), one_rank(document))


@versions
def test_data_parallel_with_a_rank_that_holds_no_parameter(base, one_rank):
    assert_same_training(train(base(), OVERLAP, parallel("Etttt||mL", ep=2)), one_rank(base()))


@versions
@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_recompute_with_packing_and_padding(base, one_rank, recompute):
    outcome = train(base(), PACKED, {"megatron": RECOMPUTE[recompute]}, parallel(**INTERLEAVED, cp=2))
    assert_same_training(outcome, one_rank(base(), PACKED))


def combination(seed):
    generator = random.Random(seed)
    while True:
        model = {"moe": generator.random() < 0.75, "tied": generator.random() < 0.5}
        layout, pp = generator.choice(
            [("Ett|tt|m|L", 2), ("Etttt|mL", 2), ("Ettttm|L", 2), ("E|tttt|m|L", 4), ("Etttt|m|L", 3)]
        )
        sizes = {name: generator.choice([1, 2, 2, 4]) for name in ("tp", "cp", "ep", "etp")}
        sizes |= {"sp": generator.random() < 0.7, "world": generator.choice([6, 8, 8]), "layout": layout, "pp": pp}
        sizes |= {} if model["moe"] else {"ep": 1, "etp": 1}
        speed = merged(
            generator.choice([{}, OVERLAP, PLAIN_DDP]), {"megatron": generator.choice([{}, *RECOMPUTE.values()])}
        )
        yield model, generator.choice([{}, PACKED]), merged(speed, parallel(**sizes))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=versions), pytest.param(1, marks=versions), *range(2, 10)])
def test_seeded_combination(base, one_rank, seed):
    for model, packing, arrangement in combination(seed):
        try:
            make_run(base(**model), packing, arrangement)
        except UserError:
            continue
        assert_same_training(train(base(**model), packing, arrangement), one_rank(base(**model), packing))
        return


@pytest.mark.parametrize(
    ("model", "sizes", "dtype"),
    [
        ({"tied": True}, {"tp": 2, "ep": 2, "world": 8}, "bfloat16"),
        ({"tied": False}, {"layout": "Etttt|m|L", "cp": 2}, "float32"),
        ({"tied": True, "moe": False}, {**INTERLEAVED, "tp": 2, "sp": False}, "float32"),
    ],
    ids=str,
)
def test_every_copy_of_every_weight_stays_equal_to_the_bit_over_20_steps(base, model, sizes, dtype):
    options = {"model": {"dtype": dtype}, "data": {"valid": None}, "train": {"global_batch_size": 2}}
    outcome = train(base(**model), options, OVERLAP, parallel(**{"layout": "Etttt|mL"} | sizes), steps=20)
    whole = assemble(outcome.weights)
    assert sum(values.numel() for _, _, values in outcome.weights) > sum(tensor.numel() for tensor in whole.values())


@pytest.mark.te
@pytest.mark.parametrize("sizes", [{"tp": 2, "etp": 2}, {"tp": 4}, {"ep": 2, "cp": 2}], ids=str)
def test_transformer_engine_equals_the_torch_backend(base, one_rank, sizes):
    options = {"model": {"backend": "transformer_engine"}, "megatron": RECOMPUTE["full"]}
    assert_same_training(train(base(), PACKED, options, parallel(**INTERLEAVED, **sizes)), one_rank(base(), PACKED))
