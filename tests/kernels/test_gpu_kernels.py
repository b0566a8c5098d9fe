"""The kernels that only a GPU takes, on the virtual one, against their references."""

import pytest
import torch
import torch.distributed as dist

from harness import host
from harness.compare import relative_error
from harness.ranks import on_one_rank, on_ranks
from mcore_qwen35.kernels import cross_entropy, reference
from mcore_qwen35.kernels.attention import causal_attention
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.experts import grouped_linear
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS


def loss_of_a_shard(hidden, weight, targets, scales):
    from mcore_qwen35.kernels import triton_loss

    host.join()
    cross_entropy._BLOCK_LOGITS["cuda"], triton_loss._TILE = 1, 2048
    hidden = hidden.cuda().requires_grad_()
    shard = weight.chunk(dist.get_world_size())[dist.get_rank()].cuda().requires_grad_()
    total, losses = cross_entropy.linear_cross_entropy(hidden, shard, targets.cuda(), scales.cuda(), dist.group.WORLD)
    total.backward()
    assert COUNTS.kernels["_row_totals"] == COUNTS.kernels["_write_gradient"] == -(-len(hidden) // 128)
    return [x.cpu() for x in (losses, hidden.grad.float(), shard.grad)]


@pytest.mark.te
@pytest.mark.parametrize("has_teacher", [False, True])
@pytest.mark.parametrize(
    ("ranks", "tokens", "vocabulary", "dtype", "tolerance"),
    [(1, 150, 75, torch.bfloat16, 2e-2), (3, 150, 75, torch.float32, 2e-5), (2, 5, 9002, torch.float32, 2e-5)],
    ids=["two blocks", "three ranks", "several tiles a row"],
)
def test_the_triton_loss(ranks, tokens, vocabulary, dtype, tolerance, has_teacher):
    torch.manual_seed(0)
    hidden, weight, teacher = (torch.randn(rows, 9).div(1.5).to(dtype) for rows in (tokens, vocabulary, tokens))
    targets, scales = teacher if has_teacher else torch.randint(vocabulary, (tokens,)), torch.rand(tokens)
    losses, d_hidden, d_weight = zip(*on_ranks(ranks, loss_of_a_shard, hidden, weight, targets, scales), strict=True)
    leaves = [x.double().requires_grad_() for x in (hidden, weight)]
    plain = reference.linear_kl if has_teacher else reference.linear_cross_entropy
    total, expected = plain(*leaves, targets.double() if has_teacher else targets, scales)
    wanted = expected.detach(), *torch.autograd.grad(total, leaves)
    assert max(map(relative_error, (losses[-1], sum(d_hidden), torch.cat(d_weight)), wanted)) < tolerance


def distance_of_a_shard(hidden, weight, teacher, scales, present):
    host.join()
    cross_entropy._BLOCK_LOGITS.update(cpu=1, cuda=1)
    moved = [x.to(torch.cuda.current_device()) for x in (hidden, weight, teacher, scales, present)]
    moved[:2] = moved[0].requires_grad_(), moved[1].chunk(dist.get_world_size())[dist.get_rank()].requires_grad_()
    padding = 2 * (dist.get_rank() == dist.get_world_size() - 1)
    total, losses = cross_entropy.linear_total_variation(*moved, dist.group.WORLD, padding=padding)
    total.backward()
    return COUNTS.kernels["_write_distance_gradient"], *(x.cpu() for x in (losses, moved[0].grad, moved[1].grad))


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.te)])
@pytest.mark.parametrize(
    ("ranks", "chains", "steps", "vocabulary"),
    [(1, 150, 1, 75), (2, 50, 3, 76), (1, 2, 2, 9002)],
    ids=["one step", "a chain at a block's end", "several tiles a row"],
)
def test_the_total_variation_loss(ranks, chains, steps, vocabulary, is_fused):
    torch.manual_seed(0)
    hidden, weight, teacher = (torch.randn(rows, 9) / 1.5 for rows in (chains * steps, vocabulary, chains * steps))
    others = hidden + teacher / 2, torch.rand(chains * steps), torch.rand(chains, steps) < 0.8
    launches, losses, d_hidden, d_weight = zip(
        *on_ranks(ranks, distance_of_a_shard, hidden, weight, *others), strict=True
    )
    leaves = [x.double().requires_grad_() for x in (hidden, weight)]
    total, expected = reference.linear_total_variation(leaves[0], leaves[1][:-2], others[0].double(), *others[1:])
    wanted = expected.detach(), *torch.autograd.grad(total, leaves)
    assert bool(launches[0]) == is_fused
    assert max(map(relative_error, (losses[-1], sum(d_hidden), torch.cat(d_weight)), wanted)) < 2e-5


def grouped(x, counts, weights):
    leaves = [each.cuda().requires_grad_() for each in (x, weights)]
    output = grouped_linear(leaves[0], counts, leaves[1])
    return COUNTS.kernels["_grouped_mm"], [
        y.detach().cpu() for y in (output, *torch.autograd.grad(output.sum(), leaves))
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "launches"), [(24, 1), (12, 0)], ids=["one product", "rows that it can't take"])
def test_experts_are_one_grouped_product_where_torch_has_one(rows, launches):
    counts, x, weights = [0, 5, 0, 17, 1], torch.randn(23, 16).bfloat16(), torch.randn(5, rows, 16).bfloat16()
    leaves = [each.double().requires_grad_() for each in (x, weights)]
    output = reference.grouped_linear(leaves[0], counts, leaves[1])
    launched, found = on_one_rank(grouped, x, counts, weights)
    assert launched == launches
    assert max(map(relative_error, found, (output.detach(), *torch.autograd.grad(output.sum(), leaves)))) < 2e-2


def gradient_of_empty_experts_on_a_faulty_blackwell():
    grouped_mm = torch._grouped_mm

    def leaving_empty_groups_unwritten(left, right, ends):
        output = grouped_mm(left, right, ends)
        if output.dim() == 3:
            output[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
        return output

    torch._grouped_mm = leaving_empty_groups_unwritten
    torch.cuda.get_device_capability = lambda device=None: (10, 0)
    _, (_, _, d_weights) = grouped(torch.randn(6, 16).bfloat16(), [0, 5, 0, 1], torch.randn(4, 8, 16).bfloat16())
    return d_weights


@pytest.mark.gpu
def test_an_expert_with_no_tokens_gets_a_zero_gradient_where_torch_leaves_it_unwritten():
    d_weights = on_one_rank(gradient_of_empty_experts_on_a_faulty_blackwell)
    assert not d_weights[::2].any() and d_weights[1::2].isfinite().all() and d_weights[1::2].any()


def attended(tensors, lengths):
    leaves = [x.cuda().requires_grad_() for x in tensors]
    output = causal_attention(*leaves, Documents.of(lengths, "cuda"), 0.0)
    found = output.detach(), *torch.autograd.grad(output, leaves, leaves[0].detach())
    return COUNTS.kernels["_flash_attention_forward"], [x.cpu() for x in found]


@pytest.mark.gpu
def test_attention_over_documents_is_one_launch():
    lengths, tensors = (3, 1, 20, 6), [torch.randn(30, 1, heads, 16).bfloat16() for heads in (6, 2, 2)]
    query, key, value = leaves = [x.double().requires_grad_() for x in tensors]
    output = reference.draft_attention(query, [(key, value)], Documents.of(lengths))
    launched, found = on_one_rank(attended, tensors, lengths)
    assert launched == 1
    assert max(map(relative_error, found, (output.detach(), *torch.autograd.grad(output, leaves, query)))) < 2e-2
