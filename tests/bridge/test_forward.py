"""A chunk under `GPTModel`'s arguments, in a host of stock Megatron parts."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from harness import host
from harness.compare import assert_close, relative_error
from harness.ranks import RankError, on_one_rank, on_ranks
from harness.reference import Reference
from harness.tiny import SEQ, VOCABULARY
from mcore_qwen35 import UserError

LENGTHS, PADDED = [5, 1, 12, 7], [8, 4, 12, 8]


def documents():
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(VOCABULARY, (length,), generator=generator) for length in LENGTHS]
    return ids, [
        torch.rand(length, generator=generator).where(each % 4 > 0, 0)
        for length, each in zip(LENGTHS, ids, strict=True)
    ]


def packed(parts, value):
    rows = [F.pad(part, (0, room - len(part)), value=value) for part, room in zip(parts, PADDED, strict=True)]
    return host.own_slice(torch.cat(rows)[None], PADDED)


def packed_step(folder, layout, sizes, with_labels):
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams

    host.start_megatron(**sizes)
    (bridge, chunks), (ids, weights), cp = host.loaded(folder, layout), documents(), sizes.get("cp", 1)
    real, padded = (
        torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=bridge.device) for x in (LENGTHS, PADDED)
    )
    packing = PackedSeqParams("thd", real, real, padded, padded, max(PADDED), max(PADDED))
    tokens, labels, mask = packed(ids, 0), packed([x[1:] for x in ids], -100), packed([x[1:] for x in weights], 0)

    def loss_of(output):
        logits_or_losses = output.detach().cpu().clone()
        if not with_labels:
            output = F.cross_entropy(output[0], labels[0], reduction="none")[None]
        # Each CP rank holds a part of a sum, which Megatron averages after it has multiplied by CP.
        return (output * mask).sum(), logits_or_losses

    def forward_step(_, chunk):
        plan = chunk.module.plan  # As in Megatron-LM's own loop, a stage gets only what it reads.
        given = {"labels": labels, "loss_mask": mask} if with_labels else {"loss_mask": packed(weights, 0)}
        given = given | {"runtime_gather_output": True} if plan.has_loss else {}
        ids = tokens if plan.has_embedding or not with_labels else None
        return chunk(ids, None, None, packed_seq_params=packing, **given), loss_of

    outputs = host.run_schedule(bridge, chunks, [None] * 2, forward_step, sum(PADDED))
    places = host.own_slice(torch.arange(sum(PADDED))[None], PADDED)[0].cpu()
    assert cp == parallel_state.get_context_parallel_world_size()
    return outputs and (places, outputs[0]), bridge.take_mtp_losses(chunks), host.gradients_of(bridge, chunks)


@pytest.mark.parametrize(
    ("layout", "sizes", "with_labels"),
    [
        (None, {}, True),
        pytest.param("Et|ttt|m|L", {"pp": 4}, True, marks=pytest.mark.versions),
        ("Etttt|mL", {"pp": 2, "tp": 2, "cp": 2}, True),
        ("Etttt|m|L", {"pp": 3, "cp": 2}, False),
        (None, {"tp": 2}, False),
        pytest.param(None, {"tp": 2}, True, marks=[pytest.mark.gpu, pytest.mark.versions]),
    ],
    ids=str,
)
def test_packed_and_padded_documents_with_weights_equal_transformers(model_folder, layout, sizes, with_labels):
    ranks = sizes.get("pp", 1) * sizes.get("tp", 1) * sizes.get("cp", 1)
    results = on_ranks(ranks, packed_step, model_folder(), layout, sizes, with_labels)
    reference, (ids, weights) = Reference(model_folder()), documents()
    losses = [host.token_losses(reference, {"input_ids": x.tolist(), "labels": x.tolist()}) for x in ids]
    loss, head_loss = (
        sum((each[which] * weight[1 + which :]).sum() for each, weight in zip(losses, weights, strict=True))
        for which in (0, 1)
    )
    head_loss = head_loss / sum(weight[2:].sum() for weight in weights)
    wanted = [each[0] for each in losses] if with_labels else [reference.logits(x[None])[0][0] for x in ids]
    starts = accumulate(PADDED, initial=0)
    by_place = {start + at: value for start, each in zip(starts, wanted, strict=False) for at, value in enumerate(each)}
    for places, output in filter(None, (result[0] for result in results)):
        known = [at for at, place in enumerate(places.tolist()) if place in by_place]
        assert (
            relative_error(output[0, known], torch.stack([by_place[int(places[at])] for at in known]).detach()) < 1e-4
        )
    assert [result[1] for result in results] == [[pytest.approx(head_loss.item(), rel=1e-5)]] * ranks
    assert_close(results[0][2], host.gradients_from(reference, loss + 0.1 * head_loss))


def several_steps(folder, ids):
    host.start_megatron()
    bridge, (chunk,) = host.loaded(folder, mtp_num_layers=2, mtp_loss_scaling_factor=0.5)
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    with torch.no_grad():
        resting = chunk(ids, None, None, labels)
    losses = chunk(ids, None, None, labels)
    assert torch.equal(losses, resting)
    losses.sum().backward()
    return bridge.take_mtp_losses([chunk]), host.gradients_of(bridge, [chunk])


def test_two_draft_steps_train_behind_a_plain_backward_pass(model_folder):
    ids, reference = torch.arange(14).view(2, 7) * 5, Reference(model_folder())
    losses, gradients = on_one_rank(several_steps, model_folder(), ids)
    own, *steps = (
        torch.cat([F.cross_entropy(each[k][: 6 - k], row[1 + k :], reduction="none") for row, each in served])
        for served in [[(row, reference.served_logits(row, 2)) for row in ids]]
        for k in range(3)
    )
    assert losses == pytest.approx([step.mean().item() for step in steps], rel=1e-5)
    assert_close(gradients, host.gradients_from(reference, own.sum() + 0.5 * sum(step.mean() for step in steps) / 2))


def with_stock_finalize(folder, layout, pp, vp, embedding_ranks, wrapped):
    from megatron.core.distributed import finalize_model_grads

    chosen = {"get_embedding_ranks": lambda ranks, *_: [ranks[at] for at in embedding_ranks]} if embedding_ranks else {}
    host.start_megatron(pp=pp, vp=vp, **chosen)
    bridge, chunks = host.loaded(folder, layout)
    assert bridge.config.finalize_model_grads_func is bridge.finalize_model_grads
    hidden = lambda *args, **kwargs: finalize_model_grads(*args, **kwargs)  # noqa: E731
    bridge.config.finalize_model_grads_func = hidden if wrapped else finalize_model_grads
    ids = torch.arange(SEQ)[None]
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)

    def forward_step(_, chunk):
        return chunk(ids, None, None, labels), lambda losses: (losses.sum() / (SEQ - 1), None)

    host.run_schedule(bridge, chunks, [None] * pp, forward_step, SEQ)
    return host.gradients_of(bridge, chunks)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("layout", "pp", "tied", "embedding_ranks"),
    [("Etttt|mL", 2, False, None), ("Etttt|mL", 2, True, None), ("Etttt|m|L", 3, False, [0, 1])],
    ids=str,
)
def test_megatrons_own_finalize_is_right_where_it_can_be(model_folder, layout, pp, tied, embedding_ranks):
    gradients = on_ranks(pp, with_stock_finalize, model_folder(tied=tied), layout, pp, None, embedding_ranks, False)[0]
    row = {"input_ids": list(range(SEQ))}
    assert_close(gradients, Reference(model_folder(tied=tied)).gradients([row], 0.1)[2])


@pytest.mark.parametrize(
    ("layout", "pp", "vp", "tied", "wrapped"),
    [("Etttt|m|L", 3, None, False, False), ("Etttt|m|L", 3, None, True, True), ("Ett|tt|m|L", 2, 2, True, True)],
    ids=str,
)
def test_and_is_refused_by_name_where_it_would_miss_a_copy(model_folder, layout, pp, vp, tied, wrapped):
    with pytest.raises(RankError, match="finalize_model_grads_func = bridge.finalize_model_grads"):
        on_ranks(pp, with_stock_finalize, model_folder(tied=tied), layout, pp, vp, None, wrapped)


def refusals(folder):
    from megatron.core.packed_seq_params import PackedSeqParams

    from mcore_qwen35 import Bridge

    with pytest.raises(UserError, match="initialize_model_parallel"):
        Bridge.from_pretrained(folder)
    host.start_megatron()
    for fields, words in (
        ({"hidden_size": 64}, "hidden_size is 64, but .* make it 32"),
        ({"tensor_model_parallel_size": 2}, "make it 1"),
        ({"recompute_granularty": "full"}, "Did you mean recompute_granularity"),
        ({"moe_router_score_function": "sigmoid"}, "^moe_router_score_function would contradict"),
        ({"dtype": torch.float16}, "torch.bfloat16 or torch.float32"),
        ({"mtp_num_layers": 99}, "^mtp_num_layers is 99"),
        ({"layout": "EttttL"}, "pass mtp_num_layers=0"),
        ({"fp8": "hybrid", "backend": "torch"}, "^fp8 needs backend=transformer_engine"),
    ):
        with pytest.raises(UserError, match=words):
            host.loaded(folder, **fields)
    (_, (chunk,)), ids = host.loaded(folder, hidden_size=32, fp32_residual_connection=False), torch.arange(6)[None]
    causal, restarting = torch.ones(1, 1, 6, 6).triu(1).bool(), torch.tensor([[0, 1, 2, 0, 1, 2]])
    for arguments, words in (
        ({"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}, "Pad on the right"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]])}, "Pad on the right"),
        ({"attention_mask": causal | (ids.T > 2) & (ids < 3)}, "packed_seq_params"),
        ({"position_ids": restarting}, "position_ids start again"),
        ({"labels": ids[:, 1:]}, r"labels is \[1, 5\]"),
        ({"labels": ids + VOCABULARY}, "outside the vocabulary"),
        ({"decoder_input": ids}, "takes no decoder_input"),
        ({"packed_seq_params": PackedSeqParams("thd", torch.tensor([0, 9]))}, "at most the 6 tokens"),
    ):
        with pytest.raises(UserError, match=words):
            chunk(ids, **arguments)
    for tokens, words in ((ids[0], r"must be \[batch, seq\]"), (ids + VOCABULARY, "outside the vocabulary")):
        with pytest.raises(UserError, match=words):
            chunk(tokens)
    host.loaded(folder, recompute_modules=None, recompute_method=None, fp8=None, fp8_recipe="delayed")
    for mask, positions in ((causal, ids), (ids < 4, ids * (ids < 4))):
        assert torch.equal(chunk(ids, positions, mask), chunk(ids))


def test_what_would_be_silently_wrong_is_refused(model_folder):
    on_one_rank(refusals, model_folder())


def head_loss_beside_padding(folder, ids):
    host.start_megatron()
    bridge, (chunk,) = host.loaded(folder, variable_seq_lengths=True)
    padded = F.pad(ids, (0, 16))
    chunk(padded, None, F.pad(torch.ones_like(ids), (0, 16)), loss_mask=torch.ones_like(padded)).sum().backward()
    return bridge.take_mtp_losses([chunk])


def test_a_dense_models_head_skips_the_padding_that_attention_mask_marks(model_folder):
    ids, folder = torch.arange(1, 9)[None], model_folder(moe=False)
    _, wanted = host.token_losses(Reference(folder), {"input_ids": ids[0].tolist(), "labels": ids[0].tolist()})
    assert on_one_rank(head_loss_beside_padding, folder, ids) == [pytest.approx(wanted.mean().item(), rel=1e-5)]


def frozen_on_the_first_stage(folder):
    host.start_megatron(pp=2)
    (bridge, chunks), ids = host.loaded(folder, "Etttt|mL"), torch.arange(SEQ)[None]
    chunks[0].embedding.requires_grad_(not chunks[0].pre_process)
    with pytest.raises(UserError, match="are frozen and some train"):
        host.run_schedule(bridge, chunks, [0], lambda _, chunk: (chunk(ids, labels=ids), lambda x: (x.sum(), 0)), SEQ)


def test_freezing_one_copy_of_the_embedding_is_refused(model_folder):
    on_ranks(2, frozen_on_the_first_stage, model_folder(), timeout=60)


def largest_tensor(folder, seq):
    from mcore_qwen35.kernels import cross_entropy

    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.shape[-1:] == (5000,):
                self.rows = max(self.rows, result.numel() // 5000)
            return result

    host.start_megatron()
    (_, (chunk,)), ids = host.loaded(folder), torch.arange(seq)[None]
    cross_entropy._BLOCK_LOGITS["cpu"] = 1
    with Largest() as largest:
        chunk(ids, None, None, ids + 1).sum().backward()
    return largest.rows


def test_per_token_losses_never_hold_the_whole_logits(model_folder):
    assert on_one_rank(largest_tensor, model_folder(vocab_size=5000), 400) == 128
