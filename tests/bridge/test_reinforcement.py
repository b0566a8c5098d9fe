"""What an RL host asks of a chunk: log-probabilities, hidden states, values, router replay and LoRA."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.distributions import Categorical

from harness import host
from harness.adam import ReferenceRun
from harness.compare import assert_close, relative_error
from harness.ranks import on_one_rank, on_ranks
from harness.tiny import SEQ, VOCABULARY
from mcore_qwen35 import UserError

GENERATOR = torch.Generator().manual_seed(0)
# Three micro-batches of two rows.
IDS = torch.randint(VOCABULARY, (3, 2, SEQ), generator=GENERATOR)
LABELS = IDS.roll(-1, -1).masked_fill(torch.rand(IDS.shape, generator=GENERATOR) < 0.2, -100)
TEMPERATURES = torch.tensor([[0.7], [1.3]])
UPSTREAM = torch.randn(3, 2, SEQ, generator=GENERATOR)
EXPERTS = torch.rand(3, 2, SEQ, 4, 8, generator=GENERATOR).argsort()[..., :3]
FULL_RECOMPUTE = {"recompute_granularity": "full"}


def run(bridge, chunks, arguments_of, loss_of, **options):
    """Returns this rank's places in the sequence, and each micro-batch's output on the last stage."""

    def forward_step(number, chunk):
        def loss(output):
            return (loss_of(output) * host.own_slice(UPSTREAM[number])).sum(), output.detach().cpu().clone()

        return chunk(host.own_slice(IDS[number]), **arguments_of(number)), loss

    outputs = host.run_schedule(bridge, chunks, range(3), forward_step, SEQ, **options)
    return host.own_slice(torch.arange(SEQ)[None])[0].cpu(), outputs


def loaded(folder, layout, sizes, **fields):
    host.start_megatron(**sizes)
    return host.loaded(folder, layout, variable_seq_lengths=True, **fields)


def trunk_gradients(reference, outputs):
    loss = (torch.stack(outputs).view_as(UPSTREAM) * UPSTREAM).sum() / len(IDS)
    loss.backward()
    return {name: held.grad for name, held in reference.model.named_parameters() if held.grad is not None}


def assert_outputs(ranks, expected):
    """`expected` is [micro-batch, ..., seq] for the whole sequence."""
    last_stages = [(places, outputs) for (places, outputs), *_ in ranks if outputs]
    assert last_stages
    for places, outputs in last_stages:
        assert relative_error(torch.stack(outputs), expected.detach()[..., places]) < 1e-4


def scores_step(folder, layout, sizes):
    bridge, chunks = loaded(folder, layout, sizes, mtp_detach=True)

    def arguments(number):
        labels = host.own_slice(LABELS[number])
        return {"labels": labels, "temperature": TEMPERATURES, "returns": "log_probs_and_entropy"}

    return run(bridge, chunks, arguments, lambda scores: scores[0] + 0.3 * scores[1]), host.gradients_of(bridge, chunks)


@pytest.mark.parametrize(
    ("layout", "sizes", "tied"),
    [("Etttt|m|L", {"pp": 3}, True), pytest.param(None, {"tp": 2, "cp": 2}, False, marks=pytest.mark.versions)],
    ids=str,
)
def test_log_probs_and_entropy_at_a_temperature(model_folder, layout, sizes, tied):
    ranks = on_ranks(3 if layout else 4, scores_step, model_folder(tied=tied), layout, sizes)
    reference = ReferenceRun(tied=tied)
    logits = torch.stack([reference.logits(row) for row in IDS.flatten(0, 1)]).unflatten(0, (3, 2))
    distribution = Categorical(logits=logits / TEMPERATURES[..., None])
    scores = torch.stack([distribution.log_prob(LABELS.clamp(min=0)), distribution.entropy()], dim=1)
    scores = scores * (LABELS >= 0)[:, None]
    assert_outputs(ranks, scores)
    expected = trunk_gradients(reference, list(scores[:, 0] + 0.3 * scores[:, 1]))
    assert_close({name: ranks[0][1][name] for name in expected}, expected)


def hidden_step(folder, sizes):
    bridge, chunks = loaded(folder, None, sizes, mtp_num_layers=0)
    (places, outputs) = run(bridge, chunks, lambda _: {"returns": "hidden_states"}, lambda hidden: hidden[..., 3])
    return ((places, [output.mT for output in outputs]),)


def test_hidden_states(model_folder):
    reference = ReferenceRun()
    hidden = torch.stack([reference.hidden(row).T for row in IDS.flatten(0, 1)]).unflatten(0, (3, 2))
    assert_outputs(on_ranks(4, hidden_step, model_folder(), {"tp": 2, "cp": 2}), hidden)


def critic_step(folder, layout, sizes, export):
    bridge, chunks = loaded(folder, layout, sizes, value_head=True)
    score = host.exported(bridge, chunks)["score.weight"]
    for chunk in chunks:
        assert not hasattr(chunk, "output_layer")
    if export:
        bridge.save_weights(chunks, export)
    return run(bridge, chunks, lambda _: {}, lambda values: values), host.gradients_of(bridge, chunks), score


@pytest.mark.parametrize(
    ("layout", "sizes", "tied"), [("Etttt||L", {"pp": 3}, True), (None, {"tp": 2}, False)], ids=str
)
def test_a_value_head_trains_and_is_saved_beside_a_whole_language_model(model_folder, tmp_path, layout, sizes, tied):
    folder = model_folder(tied=tied)
    ranks = on_ranks(3 if layout else 2, critic_step, folder, layout, sizes, tmp_path / "critic")
    _, gradients, score = ranks[0]
    reference = ReferenceRun(tied=tied)
    score.requires_grad_()
    values = torch.stack([F.linear(reference.hidden(row), score)[:, 0] for row in IDS.flatten(0, 1)]).view_as(IDS)
    assert_outputs(ranks, values)
    assert_close(gradients, trunk_gradients(reference, list(values)) | {"score.weight": score.grad})

    (saved,) = (tmp_path / "critic").glob("model*.safetensors")
    assert_close(load_file(saved), load_file(folder / "model.safetensors"), tolerance=0)
    torch.testing.assert_close(load_file(tmp_path / "critic" / "value_head.safetensors"), {"score.weight": score})
    save_file({"score.weight": 2 * score.detach()}, tmp_path / "critic" / "value_head.safetensors")
    assert torch.equal(on_one_rank(critic_step, tmp_path / "critic", None, {}, None)[2], 2 * score)


def replay_step(folder, layout, sizes, fields):
    bridge, chunks = loaded(folder, layout, sizes, mtp_detach=True, **fields)

    def arguments(number, **others):
        return {"labels": host.own_slice(LABELS[number]), "returns": "log_probs", **others}

    def replaying(number):
        return arguments(number, routed_experts=host.own_slice(EXPERTS[number]))

    with torch.no_grad():
        recording = partial(arguments, record_experts=True)
        run(bridge, chunks, recording, lambda x: x, forward_only=True, ddp=chunks)
    records = bridge.take_routed_experts(chunks)
    assert bridge.take_routed_experts(chunks) == []
    return run(bridge, chunks, replaying, lambda x: x), host.gradients_of(bridge, chunks), records


@pytest.mark.parametrize(
    ("layout", "sizes", "fields"),
    [
        pytest.param("Ett|tt|m|L", {"pp": 4}, FULL_RECOMPUTE, marks=pytest.mark.versions),
        (None, {"tp": 2, "cp": 2, "ep": 2}, {"recompute_granularity": "selective", "recompute_modules": ["moe"]}),
    ],
    ids=str,
)
def test_experts_are_recorded_and_replayed_under_recomputation(model_folder, layout, sizes, fields):
    ranks = on_ranks(4, replay_step, model_folder(), layout, sizes, fields)
    reference = ReferenceRun()
    layers = reference.model.model.layers
    chosen = []
    hooks = [layer.mlp.gate.register_forward_hook(lambda _, __, out: chosen.append(out[2])) for layer in layers]
    reference.model.model(IDS.flatten(0, 1))
    own_choices = torch.stack(chosen, dim=1).view_as(EXPERTS).sort().values
    for (places, _), _, records in ranks:
        assert torch.equal(torch.stack(records).sort().values, own_choices[:, :, places])
    for hook in hooks:
        hook.remove()

    for index, layer in enumerate(layers):
        experts = EXPERTS[..., index, :].flatten(0, 2)

        def replay(gate, inputs, _, experts=experts):
            logits = F.linear(inputs[0].flatten(0, -2), gate.weight)
            return logits, logits.gather(1, experts).softmax(-1), experts

        layer.mlp.gate.register_forward_hook(replay)
    logits = reference.model.lm_head(reference.model.model(IDS.flatten(0, 1)).last_hidden_state)
    log_probs = -F.cross_entropy(logits.mT, LABELS.flatten(0, 1), reduction="none").view_as(IDS)
    assert_outputs(ranks, log_probs)
    expected = trunk_gradients(reference, list(log_probs))
    gradients = ranks[0][1]
    assert_close({name: gradients[name] for name in expected}, expected)
    assert gradients["mtp.layers.0.mlp.gate.weight"].any()  # The head's router chose for itself.


def lora_run(folder, layout, sizes, output):
    from megatron.core import dist_checkpointing

    bridge, chunks = loaded(folder, layout, sizes, lora={"rank": 2, "alpha": 6})
    (chunk,) = chunks
    if (output / "shards" / ".metadata").exists():
        chunk.load_state_dict(dist_checkpointing.load(chunk.sharded_state_dict(), str(output / "shards")))
        return host.exported(bridge, chunks)
    generator = torch.Generator().manual_seed(0)
    for adapter in chunk.adapters:
        adapter.B.data.copy_(0.1 * torch.randn(adapter.B.shape, generator=generator))

    def log_probs():
        with torch.no_grad():
            arguments = lambda number: {"labels": LABELS[number], "returns": "log_probs"}  # noqa: E731
            return run(bridge, chunks, arguments, lambda x: x, forward_only=True, ddp=chunks)

    with bridge.adapters_disabled(chunks):
        plain = log_probs()
    bridge.save_adapter(chunks, output / "adapter")
    bridge.save_weights(chunks, output / "merged")
    (output / "shards").mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(chunk.sharded_state_dict(), str(output / "shards"))
    return plain, log_probs(), dict(bridge.export_adapter(chunks))


def test_lora_is_saved_as_an_adapter_merged_and_in_megatrons_checkpoint(model_folder, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    def log_probs(model):
        logits = model(IDS.flatten(0, 1)).logits
        return -F.cross_entropy(logits.mT, LABELS.flatten(0, 1), reduction="none").view_as(IDS)

    ranks = on_ranks(4, lora_run, model_folder(), "Etttt|mL", {"pp": 2, "tp": 2}, tmp_path)
    base = AutoModelForCausalLM.from_pretrained(model_folder())
    plain = log_probs(base)
    assert_outputs(ranks, plain)
    adapted = log_probs(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert relative_error(adapted.detach(), plain.detach()) > 1e-2
    for expected in (adapted, log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))):
        assert_outputs([rank[1:] for rank in ranks], expected)
    assert_close(ranks[0][2], load_file(tmp_path / "adapter" / "adapter_model.safetensors"), tolerance=0)
    (merged,) = (tmp_path / "merged").glob("*.safetensors")
    assert_close(on_one_rank(lora_run, model_folder(), None, {}, tmp_path), load_file(merged), tolerance=1e-6)


def refusal(folder, fields, arguments):
    with pytest.raises(UserError) as caught:
        _, (chunk,) = loaded(folder, None, {}, **fields)
        chunk(IDS[0], **arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "arguments", "words"),
    [
        ({}, {"returns": "logprobs"}, "it takes losses, logits, log_probs"),
        ({}, {"returns": "log_probs"}, "needs labels"),
        ({}, {"returns": "values"}, "value_head=True"),
        ({}, {"labels": LABELS[0], "temperature": 0.5}, "temperature needs returns"),
        ({}, {"labels": LABELS[0], "returns": "log_probs", "temperature": 0}, "above 0"),
        ({}, {"routed_experts": EXPERTS[0, :, :, :2]}, "[2, 24, 4, 3]"),
        ({}, {"routed_experts": 0 * EXPERTS[0]}, "must be distinct"),
        ({"value_head": True}, {"returns": "logits"}, "no output projection"),
        ({"value_head": True, "mtp_num_layers": 1}, {}, "MTP head"),
        ({"lora": {"r": 8}}, {}, "lora['r']"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model_folder, fields, arguments, words):
    assert words in on_one_rank(refusal, model_folder(), fields, arguments)
