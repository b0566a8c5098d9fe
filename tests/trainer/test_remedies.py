"""Each remedy for a fault of Megatron's, taken away: the run must then go wrong, in the way that the fault does."""

import pytest
import torch

from harness.compare import assemble, assert_same_training, relative_error
from harness.ranks import RankError, on_one_rank
from harness.scenarios import parallel, train
from mcore_qwen35.layout.placement import EMBEDDING
from mcore_qwen35.weights.hf.boxes import Box


def wrong_gradients(outcome, expected):
    whole = assemble(expected.gradients)
    return {
        key
        for key, box, values in outcome.gradients
        if (values - whole[key][box.inside(Box.whole(whole[key].shape))]).abs().max() > 1e-3 * whole[key].abs().max()
    }


def without_replica_sums():
    from mcore_qwen35.pipeline import replicas

    replicas.sum_replica_gradients = lambda *arguments: None


@pytest.mark.parametrize("pp", [4, 2], ids=["head-on-its-own-rank", "head-in-a-later-chunk-of-rank-0"])
def test_the_heads_embedding_copy_needs_our_sum(base, one_rank, pp):
    outcome = train(base(), parallel("Ett|tt|m|L", pp), steps=1, prepare=without_replica_sums)
    assert wrong_gradients(outcome, one_rank(base())) == {EMBEDDING}


def default_embedding_ranks():
    from megatron.core import parallel_state

    return parallel_state.default_embedding_ranks([0, 1, 2, 3])


def test_megatrons_embedding_group_leaves_the_head_out_and_takes_an_untied_loss_stage_in():
    assert on_one_rank(default_embedding_ranks) == [0, 3]


def allow_batched_transfers():
    from mcore_qwen35.model import config_checks as megatron_checks

    megatron_checks.check_p2p = lambda config: None


def version():
    from mcore_qwen35.compat.versions import VERSION

    return VERSION.release


@pytest.mark.versions
def test_batched_transfers_between_two_interleaved_ranks_are_refused_where_they_go_wrong(base, one_rank):
    documents = base(), parallel("Et|t|t|tmL", 2), {"megatron": {"batch_p2p_comm": True}}
    if on_one_rank(version) >= (0, 20):
        assert_same_training(train(*documents), one_rank(base()))
        return
    with pytest.raises(RankError, match="SettingError: megatron.batch_p2p_comm"):
        train(*documents)
    assert wrong_gradients(train(*documents, steps=1, prepare=allow_batched_transfers), one_rank(base()))


def without_the_norms_sum_over_tp():
    from types import SimpleNamespace

    from mcore_qwen35.model import gdn

    gdn.tensor_parallel = SimpleNamespace(copy_to_tensor_model_parallel_region=lambda weight, group: weight)


def test_gdns_output_norm_needs_a_sum_over_tp_without_sp(base, one_rank):
    document = base(moe=False, tied=True)
    outcome = train(document, parallel(tp=2, sp=False), steps=1, prepare=without_the_norms_sum_over_tp)
    assert wrong_gradients(outcome, one_rank(document)) == {
        f"decoder.layers.{index}.self_attention.out_norm.weight" for index in range(3)
    }


def with_megatrons_rule_for_experts():
    from mcore_qwen35.model import parameters

    parameters.is_routed_expert = lambda name: False


def test_experts_that_tp_does_not_split_need_their_own_reduction_without_ep(base, one_rank):
    outcome = train(base(), parallel(tp=2), steps=1, prepare=with_megatrons_rule_for_experts)
    wrong = wrong_gradients(outcome, one_rank(base()))
    assert len(wrong) == 10 and all(".experts.experts." in key for key in wrong)


def with_megatrons_group_size():
    from mcore_qwen35.trainer import megatron_config

    megatron_config.choose_group_size = lambda microbatches, pp: pp
    megatron_config.is_valid_group_size = lambda *arguments: True


def test_megatrons_default_group_size_refuses_five_micro_batches_on_three_ranks(base):
    with pytest.raises(RankError, match="remainder of M"):
        train(
            base(), parallel("Et|t|t|t|m|L", 3), {"train": {"global_batch_size": 5}}, prepare=with_megatrons_group_size
        )


def test_gdns_output_norm_keeps_every_bit_in_a_bf16_model(base, one_rank):
    """Megatron would store the weight minus one, in bf16."""
    from safetensors.torch import load_file

    stored = load_file(f"{base()['model']['path']}/model.safetensors")["model.layers.0.linear_attn.norm.weight"]
    held = assemble(one_rank(base(), {"model": {"dtype": "bfloat16"}}, steps=0).weights)
    assert torch.equal(held["decoder.layers.0.self_attention.out_norm.weight"], stored)
    assert relative_error((stored - 1).bfloat16().float() + 1, stored) > 1e-4
