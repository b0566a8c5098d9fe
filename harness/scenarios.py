"""Trains for a few steps on real ranks, and brings back what every rank holds."""

import re
import sys
from dataclasses import dataclass, field

import torch

from harness.ranks import on_ranks
from mcore_qwen35.layout.placement import HIDDEN, MTP_HIDDEN
from mcore_qwen35.trainer.config.loading import validate_config
from mcore_qwen35.trainer.config.run import resolve_run

CPU = torch.device("cpu")


def merged(*documents):
    sections = dict.fromkeys(name for document in documents for name in document)
    return {name: {k: v for document in documents for k, v in document.get(name, {}).items()} for name in sections}


def parallel(layout=None, pp=None, tp=1, cp=1, ep=1, etp=1, sp=None, world=None):
    names = {
        "pipeline_model_parallel_layout": layout,
        "pipeline_model_parallel_size": pp,
        "tensor_model_parallel_size": tp,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "sequence_parallel": sp,
    }
    return {"parallel": names, "cluster": {"world_size": world}}


def make_run(*documents):
    return resolve_run(validate_config(merged(*documents)))


def start_trainer(document):
    """On a rank: the trainer and its data."""
    from mcore_qwen35.compat.device import start_device
    from mcore_qwen35.trainer.checkpoint.start import initial_weights
    from mcore_qwen35.trainer.data.datasets import open_datasets
    from mcore_qwen35.trainer.groups import join_world
    from mcore_qwen35.trainer.settings import megatron_settings
    from mcore_qwen35.trainer.step.trainer import Trainer

    run, device = make_run(document), start_device()
    data = open_datasets(run)
    run = run.with_images(has_images=data.has_images, trains_on_images=data.trains_on_images)
    settings = megatron_settings(run, device.type)
    join_world(device, timeout_minutes=2)
    weights = initial_weights(run, settings.transformer.init_method_std, settings.transformer.embedding_init_method_std)
    return Trainer(run, settings, weights), data


def our_logits(document):
    """On one rank: the model's and the head's [batch, seq, vocabulary] logits for the first micro-batch."""
    trainer, data = start_trainer(document)
    (stage,), (inputs,) = trainer.stages, trainer.pipeline.inputs(data.train, 0, repeat=True)
    states = stage.hidden_states(inputs)
    return [(states[name] @ stage.output_weight.T).detach().transpose(0, 1) for name in (HIDDEN, MTP_HIDDEN)]


@dataclass
class Outcome:
    """Tensors are lists of (key, box, values): every part that any rank holds, copies included."""

    metrics: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # of the first step
    weights: list = field(default_factory=list)  # after the last
    validation: dict | None = None


def held_weights(trainer):
    trainer.pipeline.gather_parameters()
    return [
        (shard.key, box, view.clone()) for held in trainer.parameters for shard, box, view in held.views(held.values())
    ]


def _held_gradients(trainer):
    from mcore_qwen35.compat.optimizer_state import owned_states

    by_parameter = {held.parameter: held for held in trainer.parameters}
    return [
        (shard.key, box, view.clone())
        for state in owned_states(trainer.optimizer)
        for owned in [state.parameter.main_grad.flatten()[state.start :][: state.updated.numel()]]
        for shard, box, view in by_parameter[state.parameter].views(owned, state.start)
    ]


def _train(document, steps, prepare):
    if prepare:
        prepare()
    trainer, data = start_trainer(document)
    outcome, step = Outcome(), trainer.optimizer.step

    def step_after_reading_gradients():
        outcome.gradients = outcome.gradients or _held_gradients(trainer)
        return step()

    trainer.optimizer.step = step_after_reading_gradients
    for number in range(1, steps + 1):
        outcome.metrics.append(trainer.step(data.train))
        # A validation between steps matters where it takes over the gathering of the weights.
        if data.valid and (number == steps or (number == 1 and trainer.settings.ddp.overlap_param_gather)):
            outcome.validation = trainer.validate(data.valid)
    outcome.weights = held_weights(trainer)
    return outcome


def train(*documents, steps=3, prepare=None, timeout=180):
    """`prepare` runs first on each rank."""
    document = merged(*documents)
    outcomes = on_ranks(make_run(document).sizes.world, _train, document, steps, prepare, timeout=timeout)
    for outcome in outcomes:
        assert [without_times(row) for row in outcome.metrics] == [without_times(row) for row in outcomes[0].metrics]
    gradients, weights = (
        [part for outcome in outcomes for part in getattr(outcome, name)] for name in ("gradients", "weights")
    )
    return Outcome(outcomes[0].metrics, gradients, weights, outcomes[0].validation)


def without_times(row):
    """Leaves out the metrics that describe the machine and its ranks, and not the training."""
    of_ranks = "second|memory|time|per_gpu|mfu|bus[yi]|expert_imbalance"
    return {name: value for name, value in row.items() if not re.search(of_ranks, name)}


def hide_flash_linear():
    """As `prepare`: in bf16 its kernels take seconds a layer in Triton's interpreter."""
    sys.modules["fla"] = None
