"""Log-probabilities and entropy, against torch's `Categorical`."""

import pytest
import torch
import torch.distributed as dist

from harness import host
from harness.compare import relative_error
from harness.ranks import on_ranks
from mcore_qwen35.kernels import cross_entropy, reference
from mcore_qwen35.kernels.log_probs import log_probs_and_entropy
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

PADDING = 2


def scores_of_a_shard(hidden, weight, labels, temperatures, upstream):
    host.join()
    cross_entropy._BLOCK_LOGITS.update(cpu=1, cuda=1)
    device = torch.cuda.current_device()
    hidden = hidden.to(device).requires_grad_()
    shard = weight.chunk(dist.get_world_size())[dist.get_rank()].to(device).requires_grad_()
    padding = PADDING if dist.get_rank() == dist.get_world_size() - 1 else 0
    scores = log_probs_and_entropy(hidden, shard, labels.to(device), temperatures.to(device), dist.group.WORLD, padding)
    scores.backward(upstream.to(device))
    return COUNTS.kernels["_row_statistics"], *(x.detach().cpu().float() for x in (scores, hidden.grad, shard.grad))


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.te)])
@pytest.mark.parametrize(
    ("ranks", "tokens", "vocabulary", "dtype", "tolerance"),
    [(1, 150, 75, torch.bfloat16, 3e-2), (3, 150, 75, torch.float32, 2e-5), (2, 5, 18002, torch.float32, 2e-5)],
    ids=["two blocks", "three ranks", "several tiles a row"],
)
def test_values_and_gradients(ranks, tokens, vocabulary, dtype, tolerance, is_fused):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 9).div(1.5).to(dtype)
    weight = torch.randn(vocabulary, 9).div(1.5).to(dtype)
    labels = torch.randint(vocabulary - PADDING, (tokens,))
    temperatures = 0.3 + torch.rand(tokens)
    upstream = torch.randn(2, tokens)
    by_rank = on_ranks(ranks, scores_of_a_shard, hidden, weight, labels, temperatures, upstream)
    launches, scores, d_hidden, d_weight = zip(*by_rank, strict=True)
    assert launches[0] == (-(-tokens // 128) if is_fused else 0)

    hidden = hidden.double().requires_grad_()
    weight = weight.double().requires_grad_()
    expected = reference.log_probs_and_entropy(hidden, weight[:-PADDING], labels, temperatures)
    expected.backward(upstream.double())
    pairs = [*zip(scores[0], expected.detach(), strict=True), (sum(d_hidden), hidden.grad)]
    pairs.append((torch.cat(d_weight), weight.grad))
    assert max(relative_error(*pair) for pair in pairs) < tolerance
