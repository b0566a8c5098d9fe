"""Each kernel against its reference, forward and backward, at sizes that fit no chunk or block."""

import pytest
import torch
import torch.distributed as dist

from harness.compare import relative_error
from harness.ranks import on_ranks
from mcore_qwen35.console import global_rank
from mcore_qwen35.kernels import cross_entropy, reference
from mcore_qwen35.kernels.causal_conv import causal_conv, conv_after
from mcore_qwen35.kernels.cross_entropy import linear_cross_entropy
from mcore_qwen35.kernels.delta_rule import delta_rule
from mcore_qwen35.kernels.delta_step import commit, look_ahead
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.draft_attention import draft_attention
from mcore_qwen35.kernels.experts import grouped_linear, scaled_swiglu
from mcore_qwen35.kernels.norm import rms_norm

LENGTHS = [(1,), (3,), (63,), (64,), (75,), (200,), (3, 5, 1), (64, 64, 1), (1, 130, 1, 1, 59, 20)]
# Against the reference in fp64, on the same rounded inputs. bf16 keeps 8 bits.
PRECISIONS = [(torch.float64, 1e-9), (torch.float32, 2e-5), (torch.bfloat16, 2e-2)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(kernel, plain, tensors, dtype, tolerance):
    ours = [tensor.to(dtype).requires_grad_() for tensor in tensors]
    theirs = [tensor.detach().double().requires_grad_() for tensor in ours]
    actual, expected = kernel(*ours), plain(*theirs)
    assert relative_error(actual.detach(), expected.detach()) < tolerance
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, ours, upstream), torch.autograd.grad(expected, theirs, upstream.double())
    for index, (got, wanted) in enumerate(zip(*gradients, strict=True)):
        assert relative_error(got, wanted) < tolerance or (got - wanted).abs().max() < tolerance * 1e-2, index


def packing(lengths):
    return (sum(lengths), 2, None) if len(lengths) == 1 else (sum(lengths), 1, Documents.of(lengths))


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_delta_rule(lengths, dtype, tolerance):
    seq, batch, documents = packing(lengths)
    rates = torch.tensor([0.001, 0.01, 0.1, 0.3, 1.0, 3.0])
    tensors = [torch.randn(seq, batch, 2, 8), torch.randn(seq, batch, 2, 8), torch.randn(seq, batch, 6, 5)]
    tensors += [-torch.rand(seq, batch, 6) * rates, torch.rand(seq, batch, 6)]
    assert_matches(
        lambda *x: delta_rule(*x, documents), lambda *x: reference.delta_rule(*x, documents), tensors, dtype, tolerance
    )


@pytest.mark.parametrize("width", [1, 4])
def test_delta_rule_goes_on_from_a_state_and_keeps_only_accepted_tokens(width):
    def tokens(count):
        shapes = ((2, 8), (2, 8), (6, 5))
        return [*(torch.randn(count, 3, *shape) for shape in shapes), -torch.rand(count, 3, 6), torch.rand(count, 3, 6)]

    prompt, drafted, last, kept = tokens(75), tokens(width), tokens(1), torch.tensor([1, 2, 4]).clamp(max=width)
    state = torch.zeros(3, 6, 8, 5)
    outputs = [delta_rule(*(x[piece] for x in prompt), state=state) for piece in (slice(5), slice(5, 75))]
    output, writes = look_ahead(*drafted, state)
    commit(state, writes, kept)
    after = look_ahead(*last, state)[0]
    for row, count in enumerate(kept):
        whole = (torch.cat([a, b[:count], c])[:, row : row + 1] for a, b, c in zip(prompt, drafted, last, strict=True))
        actual = torch.cat([*outputs, output[:count], after])[:, row : row + 1]
        assert relative_error(actual, reference.delta_rule(*whole)) < 2e-5


def test_convolution_goes_on_from_its_last_inputs():
    x, weight = torch.randn(9, 2, 7), torch.randn(7, 4)
    actual = conv_after(x[2:].transpose(0, 1), weight.T).transpose(0, 1)
    assert relative_error(actual, reference.causal_conv(x, weight)[5:]) < 2e-5


def test_delta_rule_survives_decays_that_underflow_and_keys_that_repeat():
    keys = torch.randn(1, 1, 2, 8).repeat(150, 1, 1, 1)
    decay = torch.tensor([-80.0, 0.0]).repeat(150, 1, 1)
    tensors = [torch.randn(150, 1, 2, 8), keys, torch.randn(150, 1, 2, 8), decay, torch.full((150, 1, 2), 0.99)]
    # The decay's gradient is here a small difference of large terms, so it is compared in fp64.
    assert_matches(delta_rule, reference.delta_rule, tensors, torch.float64, 1e-9)
    output = delta_rule(*(tensor.requires_grad_() for tensor in tensors))
    assert relative_error(output.detach(), reference.delta_rule(*tensors).detach()) < 2e-5
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), tensors))


def test_delta_rule_keeps_memory_linear_in_the_sequence():
    def kept(seq):
        sizes, tensors = [], [torch.rand(seq, 1, 2, *tail).requires_grad_() for tail in ([8], [8], [8], [], [])]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
            delta_rule(*tensors)
        return sum(sizes)

    assert kept(1280) <= 10 * kept(128)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_causal_conv(lengths, dtype, tolerance):
    seq, batch, documents = packing(lengths)
    tensors = [torch.randn(seq, batch, 7), torch.randn(7, 4)]
    assert_matches(
        lambda *x: causal_conv(*x, documents),
        lambda *x: reference.causal_conv(*x, documents),
        tensors,
        dtype,
        tolerance,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_rms_norm(gated, dtype, tolerance):
    tensors = [torch.randn(9, 2, 3, 11), torch.randn(11)] + [torch.randn(9, 2, 3, 11)] * gated
    kernels = (
        lambda x, weight, *gate, norm=norm: norm(x, weight, 1e-2, *gate) for norm in (rms_norm, reference.rms_norm)
    )
    assert_matches(*kernels, tensors, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("counts", [(5, 0, 17, 1), (0, 0, 3, 0)], ids=str)
def test_grouped_linear(counts, dtype, tolerance):
    kernels = (
        lambda x, w, linear=linear: linear(x, counts, w) for linear in (grouped_linear, reference.grouped_linear)
    )
    assert_matches(*kernels, [torch.randn(sum(counts), 9), torch.randn(4, 14, 9)], dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_scaled_swiglu(dtype, tolerance):
    assert_matches(scaled_swiglu, reference.scaled_swiglu, [torch.randn(23, 14), torch.rand(23)], dtype, tolerance)


def test_experts_that_get_no_token_at_all_have_zero_gradients():
    weights = torch.randn(2, 4, 3, requires_grad=True)
    scaled_swiglu(grouped_linear(torch.randn(0, 3), [0, 0], weights), torch.randn(0)).sum().backward()
    assert (weights.grad == 0).all()


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("tokens", [1, 127, 300])
def test_linear_cross_entropy(tokens, dtype, tolerance, monkeypatch):
    monkeypatch.setitem(cross_entropy._BLOCK_LOGITS, "cpu", 1)
    targets, scales = torch.randint(75, (tokens,)), torch.rand(tokens)
    kernels = (
        lambda *x, loss=loss: loss(*x, targets, scales)[0]
        for loss in (linear_cross_entropy, reference.linear_cross_entropy)
    )
    assert_matches(*kernels, [torch.randn(tokens, 9), torch.randn(75, 9) / 3], dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_kl_from_a_teacher(dtype, tolerance, monkeypatch):
    monkeypatch.setitem(cross_entropy._BLOCK_LOGITS, "cpu", 1)
    teacher, scales = torch.randn(300, 9).to(dtype), torch.rand(300)
    kernels = (
        lambda *x, loss=loss: loss(*x, teacher.to(x[0].dtype), scales)[0]
        for loss in (linear_cross_entropy, reference.linear_kl)
    )
    assert_matches(*kernels, [torch.randn(300, 9), torch.randn(75, 9) / 3], dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(("lengths", "steps"), [((1,), 2), ((75,), 2), ((3, 5, 1), 4)], ids=str)
def test_draft_attention(lengths, steps, dtype, tolerance):
    seq, batch, documents = packing(lengths)
    kernels = (
        lambda query, *x, attend=attend: attend(query, list(zip(x[::2], x[1::2], strict=True)), documents)
        for attend in (draft_attention, reference.draft_attention)
    )
    tensors = [torch.randn(seq, batch, 6, 16) * 3, *(torch.randn(seq, batch, 2, 16) for _ in range(2 * steps))]
    assert_matches(*kernels, tensors, dtype, tolerance)


def test_loss_of_no_tokens_is_zero_with_zero_gradients():
    weight = torch.randn(5, 3, requires_grad=True)
    total, losses = linear_cross_entropy(torch.randn(0, 3), weight, torch.zeros(0, dtype=torch.long), torch.zeros(0))
    total.backward()
    assert (total.item(), len(losses), weight.grad.abs().max().item()) == (0, 0, 0)


def test_loss_never_makes_a_tensor_near_the_size_of_the_logits():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = torch.randn(2048, 2, requires_grad=True), torch.randn(50_000, 2, requires_grad=True)
    with Largest() as largest:
        linear_cross_entropy(hidden, weight, torch.randint(50_000, (2048,)), torch.ones(2048))[0].backward()
    assert 0 < largest.size < 2048 * 50_000 / 10


def loss_of_vocabulary_shard(hidden, weight, targets, scales):
    from mcore_qwen35.trainer.groups import join_world

    join_world(torch.device("cpu"), 1)
    hidden, shard = hidden.clone().requires_grad_(), weight.chunk(3)[global_rank()].clone().requires_grad_()
    total, losses = linear_cross_entropy(hidden, shard, targets, scales, dist.group.WORLD)
    total.backward()
    return losses, hidden.grad, shard.grad


def test_vocabulary_parallel_loss_equals_the_whole_even_with_huge_logits():
    arguments = torch.randn(40, 9) * 30, torch.randn(75, 9), torch.randint(75, (40,)), torch.rand(40)
    losses, d_hidden, d_weight = zip(*on_ranks(3, loss_of_vocabulary_shard, *arguments), strict=True)
    hidden, weight = (x.double().requires_grad_() for x in arguments[:2])
    total, expected = reference.linear_cross_entropy(hidden, weight, *arguments[2:])
    total.backward()
    assert max(relative_error(each, expected.detach()) for each in losses) < 1e-5
    assert relative_error(sum(d_hidden), hidden.grad) < 1e-4
    assert relative_error(torch.cat(d_weight), weight.grad) < 1e-4
