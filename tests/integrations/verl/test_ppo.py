"""verl's own actor, reference and critic workers on fixed rollouts, against transformers. No rollout engine runs."""

import shlex
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributions import Categorical

from harness import adam, tiny
from harness.compare import assert_close, relative_error
from harness.ranks import RankError
from tests.integrations.verl import host
from tests.integrations.verl.host import under

pytestmark = host.WITH_VERL

ACTOR = "actor_rollout_ref.actor"
PROMPT, RESPONSE = 7, 9
TEMPERATURE, ENTROPY_FACTOR, KL_FACTOR, CLIP_RATIO, CLIP_NORM = 0.8, 0.05, 0.1, 0.2, 0.25
GENERATOR = torch.Generator().manual_seed(0)
# As verl holds rollouts: prompts padded on the left, and responses on the right.
IDS = torch.randint(tiny.VOCABULARY, (6, PROMPT + RESPONSE), generator=GENERATOR)
PLACES = torch.arange(PROMPT + RESPONSE)
REAL = (torch.tensor([[0], [3], [5], [1], [0], [2]]) <= PLACES) & (
    torch.tensor([[16], [9], [12], [15], [8], [16]]) > PLACES
)
RESPONSE_MASK = REAL[:, PROMPT:]
ADVANTAGES = torch.randn(6, 1, generator=GENERATOR).expand(6, RESPONSE)
# The policy that sampled was another, so that some ratios are clipped.
STALENESS = 0.3 * torch.randn(6, RESPONSE, generator=GENERATOR)
RETURNS = torch.randn(6, RESPONSE, generator=GENERATOR)
ROWS = [ids[real] for ids, real in zip(IDS, REAL, strict=True)]


def example_overrides():
    text = (host.ROOT / "examples" / "verl" / "grpo.sh").read_text().partition("verl.trainer.main_ppo \\")[2]
    return [word for word in shlex.split(text.replace("\\\n", " ")) if "$" not in word]


def overrides(model, layout, **engine):
    engine = {"dtype": "float32", "tensor_model_parallel_size": 1, "expert_model_parallel_size": 1} | engine
    engine = host.pipeline(layout) | engine
    return [
        *example_overrides(),
        *under("actor_rollout_ref.model", path=model),
        *under(f"{ACTOR}.megatron", **{"router_replay__mode": "disabled"} | engine),
        *under(ACTOR, ppo_max_token_len_per_gpu=32, entropy_coeff=ENTROPY_FACTOR, kl_loss_coef=KL_FACTOR),
        *under(ACTOR, kl_loss_type="mse", optim__total_training_steps=1),
        *host.adam_overrides(f"{ACTOR}.optim", CLIP_NORM),
        *under("critic", model__path=model, optim__total_training_steps=1, cliprange_value=100),
        *under("critic.megatron", **engine),
        *host.adam_overrides("critic.optim"),
    ]


def rollouts(tensors=None, **settings):
    """The batch, as verl's PPO trainer hands it to a worker."""
    from verl.utils import tensordict_utils

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    padded = {
        "input_ids": nested(ROWS),
        "position_ids": nested(torch.arange(len(row)) for row in ROWS),
        "prompts": IDS[:, :PROMPT],
        "responses": IDS[:, PROMPT:],
        "attention_mask": REAL.long(),
        "response_mask": RESPONSE_MASK.long(),
        "loss_mask": RESPONSE_MASK.long(),
    }
    settings = {"temperature": TEMPERATURE, "global_batch_size": len(IDS), "mini_batch_size": len(IDS)} | settings
    return tensordict_utils.get_tensordict(padded | (tensors or {}), settings)


def of_responses(output, name):
    """[batch, response], on every rank. In verl, the driver hands it on."""
    from verl.workers.utils.padding import no_padding_2_padding

    found = None if output is None else no_padding_2_padding(output[name], rollouts())
    return from_last_stage(found)


def from_last_stage(value):
    by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, value)
    return next(each for each in by_rank if each is not None)


def started_worker(words, role):
    from verl.workers.engine_workers import ActorRolloutRefWorker

    worker = ActorRolloutRefWorker(host.compose("ppo_trainer", words).actor_rollout_ref, role)
    worker.init_model()
    return worker


def synced_weights(engine):
    tensors, adapter_config = engine.get_per_tensor_param()
    assert adapter_config is None
    return {name: tensor.cpu() for name, tensor in tensors}


def grpo_update(words, given_experts=None):
    host.join_world()
    reference, actor = (started_worker(words, role) for role in ("ref", "actor"))
    ref_log_probs = of_responses(reference.compute_ref_log_prob(rollouts(compute_loss=False)), "log_probs")
    experts = {}
    if given_experts:
        experts["routed_experts"] = torch.nested.as_nested_tensor(given_experts, layout=torch.jagged)
    output = actor.compute_log_prob(rollouts(experts, compute_loss=False, calculate_entropy=True))
    log_probs, entropy = (of_responses(output, name) for name in ("log_probs", "entropy"))
    recorded = None
    if actor.enable_routing_replay and not given_experts:
        recorded = from_last_stage(
            None if output is None else [row.clone() for row in output["routed_experts"].unbind()]
        )
        experts["routed_experts"] = torch.nested.as_nested_tensor(recorded, layout=torch.jagged)
    known = {
        "old_log_probs": log_probs + STALENESS,
        "ref_log_prob": ref_log_probs - STALENESS,
        "advantages": ADVANTAGES,
    }
    actor.update_actor(rollouts(known | experts, calculate_entropy=True))
    return ref_log_probs, log_probs, entropy, synced_weights(actor.actor.engine), recorded


def by_response(per_row):
    """[batch, response] from each row's values at all of its positions."""
    rows = [values[-1 - count : -1] for values, count in zip(per_row, RESPONSE_MASK.sum(1).tolist(), strict=True)]
    return torch.stack([F.pad(row, (0, RESPONSE - len(row))) for row in rows])


def response_scores(reference):
    distributions = [Categorical(logits=reference.logits(row) / TEMPERATURE) for row in ROWS]
    log_probs = [each.log_prob(row.roll(-1)) for each, row in zip(distributions, ROWS, strict=True)]
    return by_response(log_probs), by_response([each.entropy() for each in distributions])


def reference_update(reference, ref_log_probs):
    """PPO's clipped objective, an entropy bonus and a KL penalty, with the detached head's loss."""
    log_probs, entropy = response_scores(reference)
    ratio = (log_probs - log_probs.detach() - STALENESS).exp()
    assert (ratio[RESPONSE_MASK] - 1).abs().max() > CLIP_RATIO and ratio.max() < 3  # verl's second clip is at 3.
    losses = -torch.minimum(ratio * ADVANTAGES, ratio.clamp(1 - CLIP_RATIO, 1 + CLIP_RATIO) * ADVANTAGES)
    losses += KL_FACTOR * (log_probs - ref_log_probs + STALENESS).square() / 2 - ENTROPY_FACTOR * entropy
    head = 0
    for row, count in zip(ROWS, RESPONSE_MASK.sum(1).tolist(), strict=True):
        head += reference.head_losses(row, row.roll(-1), detach=True)[-1 - count : -1].sum()
    assert reference.step((losses[RESPONSE_MASK].sum() + 0.1 * head) / RESPONSE_MASK.sum(), CLIP_NORM) > CLIP_NORM
    return log_probs.detach(), entropy.detach()


def assert_update(outcome, reference, ref_log_probs):
    expected = ref_log_probs, *reference_update(reference, ref_log_probs)
    assert max(map(relative_error, outcome[:3], expected)) < 1e-4
    assert_close(outcome[3], reference.weights())


def test_a_grpo_update_is_transformers_and_the_head_leaves_the_policy_alone(model_with_tokenizer):
    model = model_with_tokenizer()
    words = overrides(model, "Etttt|m|L")
    outcome = host.on_ranks(3, grpo_update, words)[0]
    reference = adam.ReferenceRun()
    assert_update(outcome, reference, response_scores(reference)[0].detach())

    without = host.on_ranks(3, grpo_update, [*words, "actor_rollout_ref.model.mtp.enable_train=False"])[0][3]
    source = load_file(model / "model.safetensors")
    assert without.keys() == source.keys()
    for name, weight in outcome[3].items():
        if name.startswith("mtp."):
            assert torch.equal(without[name], source[name]) and not torch.equal(weight, source[name])
        else:
            # The final norm is on another stage, so the norm that clips is summed in another order.
            assert relative_error(without[name], weight) < 1e-6, name


def test_recorded_experts_come_back_with_the_log_probs_under_cp(model_with_tokenizer):
    engine = {"context_parallel_size": 2, "expert_model_parallel_size": 2}
    words = [*overrides(model_with_tokenizer(), "Etttt|mL", **engine), f"{ACTOR}.megatron.router_replay.mode=R2"]
    outcome = host.on_ranks(4, grpo_update, words)[0]
    reference = adam.ReferenceRun()
    chosen = []
    for layer in reference.model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    ref_log_probs = response_scores(reference)[0].detach()
    for number, recorded in enumerate(outcome[4]):
        assert torch.equal(recorded.sort().values, torch.stack(chosen[4 * number : 4 * number + 4], 1).sort().values)
    assert_update(outcome, reference, ref_log_probs)


def test_a_rollouts_experts_are_replayed(model_with_tokenizer):
    generator = torch.Generator().manual_seed(1)
    given = [torch.rand(len(row) - 1, 4, 8, generator=generator).argsort()[..., :3].to(torch.uint8) for row in ROWS]
    words = [*overrides(model_with_tokenizer(), "Etttt|mL"), f"{ACTOR}.megatron.router_replay.mode=R3"]
    given[0] = given[0][:-3]  # This sample ends with a tool's answer, for which verl leaves zeros.
    outcome = host.on_ranks(2, grpo_update, words, [F.pad(given[0], (0, 0, 0, 0, 0, 3)), *given[1:]])[0]
    reference = adam.ReferenceRun()
    ref_log_probs = response_scores(reference)[0].detach()
    current = []

    def note_row(_, arguments):
        (number,) = (index for index, row in enumerate(ROWS) if torch.equal(row, arguments[0][0]))
        current[:] = [given[number].long()]

    def replay(index, gate, inputs, output):
        logits = F.linear(inputs[0].flatten(0, -2), gate.weight)
        experts = torch.cat([current[0][:, index], output[2][len(current[0]) :]])
        return logits, logits.gather(1, experts).softmax(-1), experts

    reference.model.model.embed_tokens.register_forward_pre_hook(note_row)
    for index, layer in enumerate(reference.model.model.layers):
        layer.mlp.gate.register_forward_hook(partial(replay, index))
    assert_update(outcome, reference, ref_log_probs)


def critic_update(words):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
    from verl.workers.utils.losses import value_loss

    host.join_world()
    config = omega_conf_to_dataclass(host.compose("ppo_trainer", words).critic)
    config.engine.max_token_len_per_gpu = config.engine.infer_max_token_len_per_gpu = 32
    parts = {"engine_config": config.engine, "optimizer_config": config.optim, "checkpoint_config": config.checkpoint}
    critic = TrainingWorker(TrainingWorkerConfig(model_type="value_model", model_config=config.model, **parts))
    critic.reset()
    critic.set_loss_fn(partial(value_loss, config=config))
    score = synced_weights(critic.engine)["score.weight"]
    values = of_responses(critic.infer_batch(rollouts(compute_loss=False)), "values")
    critic.train_mini_batch(rollouts({"values": values, "returns": RETURNS}))
    return score, values, synced_weights(critic.engine)


def test_a_critics_update_is_transformers(model_with_tokenizer):
    score, values, weights = host.on_ranks(3, critic_update, overrides(model_with_tokenizer(), "Etttt|m|L"))[0]
    reference = adam.ReferenceRun()
    reference.optimizer.add_param_group({"params": [score.requires_grad_()]})
    expected = by_response([F.linear(reference.hidden(row), score)[:, 0] for row in ROWS])
    assert relative_error(values, expected.detach()) < 1e-4
    reference.step((expected - RETURNS)[RESPONSE_MASK].square().mean() / 2)
    trunk = {name: weight for name, weight in reference.weights().items() if name.startswith("model.")}
    assert_close(weights, trunk | {"score.weight": score.detach()})


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (f"{ACTOR}.megatron.use_megatron_fsdp=True", "use_megatron_fsdp"),
        ("+actor_rollout_ref.model.override_config.num_hidden_layers=2", "num_hidden_layers"),
        (f"{ACTOR}.optim.optimizer=muon", "'muon' is not supported"),
        ("actor_rollout_ref.model.lora_rank=8", "Use lora.rank"),
        ("actor_rollout_ref.model.lora.rank=2", "lora.merge"),
        (f"+{ACTOR}.megatron.override_transformer_config.num_layers=2", "num_layers is 2"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(model_with_tokenizer, override, words):
    with pytest.raises(RankError, match=f"UserError: .*{words}"):
        host.on_ranks(1, grpo_update, [*overrides(model_with_tokenizer(), "EttttmL"), override])
