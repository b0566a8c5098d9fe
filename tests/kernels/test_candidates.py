"""A few tokens' logits from a sharded vocabulary, against the whole logits."""

import torch
import torch.distributed as dist

from harness.ranks import on_ranks
from mcore_qwen35.kernels import candidates
from mcore_qwen35.kernels.distribution import Distribution

RANKS, SHARD, VOCABULARY, K = 3, 8, 19, 10


def _compare():
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    from mcore_qwen35.trainer.groups import join_world

    join_world(torch.device("cpu"), timeout_minutes=1)
    group, rank = dist.group.WORLD, dist.get_rank()
    candidates.block_tokens = lambda weight: 32
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(RANKS * SHARD, 6, generator=generator)
    shard, padding = weight.chunk(RANKS)[rank], max(0, (rank + 1) * SHARD - VOCABULARY)
    for rows in (75, 0):
        hidden = torch.randn(rows, 6, generator=generator, requires_grad=True)
        whole = hidden @ weight[:VOCABULARY].T
        expected, tokens = whole.topk(K)
        torch.testing.assert_close(candidates.top_tokens(hidden, shard, K, group, padding), (expected, tokens))

        logits = candidates.token_logits(hidden, shard, tokens, group)
        d_logits = torch.randn(rows, K, generator=generator)
        (d_hidden,) = torch.autograd.grad(logits, hidden, d_logits)
        dist.all_reduce(d_hidden)
        torch.testing.assert_close([logits, d_hidden], [expected, *torch.autograd.grad(expected, hidden, d_logits)])

        for distribution, warpers in (
            (Distribution(), []),
            (Distribution(temperature=0), [TopKLogitsWarper(1)]),
            (Distribution(temperature=2.0, top_p=0.8), [TemperatureLogitsWarper(2.0), TopPLogitsWarper(0.8)]),
        ):
            warped = whole.detach()
            for warp in warpers:
                warped = warp(None, warped)
            found = candidates.token_probabilities(hidden, shard, tokens, distribution, group, padding)
            torch.testing.assert_close(found.float(), warped.softmax(-1).gather(1, tokens))


def test_shards_with_padding_and_fewer_tokens_than_k_give_what_the_whole_logits_do():
    on_ranks(RANKS, _compare)
