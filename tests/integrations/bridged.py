"""Builds, loads and steps a model on a rank, as a trainer on mcore-bridge does."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from harness.compare import relative_error
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT
from mcore_qwen35.layout.syntax import expand
from tests.integrations.families import IMAGE, VIDEO

MICROBATCHES = 6
# With their pipeline sizes: |mL, |m|L and tm|L, and then each interleaved.
LAYOUTS = [
    ("Etttt|mL", 2),
    ("Etttt|m|L", 3),
    ("Ett|ttm|L", 3),
    ("E|tt|tt|mL", 2),
    ("Et|t|t|t|m|L", 3),
    ("Et|t||t|tm|L", 3),
]


@dataclass(frozen=True)
class Case:
    folder: Path
    layout: str | None = None
    pp: int = 1
    width: int = 1  # ranks on each stage
    plugin: bool = True
    options: dict = field(default_factory=dict)

    @property
    def world(self):
        return self.pp * self.width

    @property
    def vp(self):
        chunks = self.layout and sum(symbol.letter == "|" for symbol in expand(self.layout)) // self.pp + 1
        return chunks if chunks and chunks > 1 else None

    def size(self, kind):
        return self.options.get(f"{kind}_model_parallel_size", 1)

    def single_stage(self):
        """mcore-bridge's own run."""
        return Case(self.folder, width=self.width, plugin=False, options=self.options)


def join_world():
    from mcore_qwen35.trainer import groups

    groups.join_world(torch.device("cuda"), timeout_minutes=1)


def start(case, pretended_rank=None):
    """With `pretended_rank`, this one process stands for that rank of the case's world."""
    from megatron.core import parallel_state

    from mcore_qwen35.integrations import register

    if case.plugin:
        register()
        register("gpt")
    if pretended_rank is None:
        join_world()
    else:
        dist.init_process_group("fake", store=dist.HashStore(), rank=pretended_rank, world_size=case.world)
    parallel_state.initialize_model_parallel(
        case.size("tensor"),
        case.pp,
        case.vp,
        expert_model_parallel_size=case.size("expert"),
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,
    )


def make_config(case):
    from mcore_bridge import ModelConfig, hf_to_mcore_config
    from transformers import AutoConfig

    settings = {
        "params_dtype": torch.float32,
        "pipeline_model_parallel_size": case.pp,
        "pipeline_model_parallel_layout": case.layout,
        "expert_tensor_parallel_size": 1,
        "overlap_p2p_comm": bool(case.vp),
        "mtp_num_layers": 1,
        "mtp_loss_scaling_factor": 0.3,
        "moe_aux_loss_coeff": 0.02,
        "calculate_per_token_loss": True,
    }
    return ModelConfig(**hf_to_mcore_config(AutoConfig.from_pretrained(case.folder)) | settings | case.options)


def build(case):
    """The rank's chunks, with NaN in every parameter."""
    from mcore_bridge import get_mcore_model
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(0)
    models = [model.cuda() for model in get_mcore_model(make_config(case))]
    for model in models:
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
    return models


def loaded(case):
    models = build(case)
    models[0].config.bridge.load_weights(models, str(case.folder))
    return models


def language_model(model):
    return getattr(model, "language_model", model)


def named_parameters(models):
    """By the names that a single stage gives them. A name comes again for each copy."""
    for model in models:
        inner = language_model(model)
        for name, parameter in model.named_parameters():
            name = name.removeprefix("language_model.")
            if found := re.match(r"decoder\.layers\.(\d+)(.*)", name):
                name = f"decoder.layers.{inner.decoder.layers[int(found[1])].layer_number - 1}{found[2]}"
            yield EMBEDDING if name == OUTPUT and inner.share_embeddings_and_output_weights else name, parameter


def microbatch(config, index):
    """Two padded rows, of a length that changes. Labels are unshifted. For a multimodal model, one holds an image."""
    generator, length = torch.Generator().manual_seed(index), 8 + 2 * (index % 4)
    input_ids = torch.randint(VIDEO, (2, length), generator=generator)
    labels = input_ids.masked_fill(torch.rand(2, length, generator=generator) < 0.3, -100)
    labels[:, 0] = labels[1, -2:] = -100
    hidden = torch.ones(2, 1, length, length, dtype=torch.bool).triu(1)
    hidden[1, :, :, -2:] = True
    batch = {"position_ids": torch.arange(length).repeat(2, 1), "attention_mask": hidden}
    if config.is_multimodal:
        input_ids[0, 2:4], labels[0, 2:4] = IMAGE, -100
        batch |= {"pixel_values": torch.randn(8, 24, generator=generator), "image_grid_thw": torch.tensor([[1, 2, 4]])}
    return {name: tensor.cuda() for name, tensor in (batch | {"input_ids": input_ids, "labels": labels}).items()}


def forward_step(batches, model):
    from megatron.core.utils import get_attr_wrapped_model

    batch = next(batches)
    labels = batch.pop("labels").roll(-1, -1)

    def total(losses):
        loss, count = losses[labels != -100].sum(), (labels != -100).sum().int()
        return loss, count, {"loss": torch.stack([loss.detach(), count])}

    return model(**batch, labels=labels if get_attr_wrapped_model(model, "post_process") else None), total


@dataclass
class Step:
    losses: dict
    gradients: list  # of (name, values)


def step(models, forward_step=forward_step):
    from megatron.core import distributed, parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    config, first = models[0].config, parallel_state.get_data_parallel_rank() * MICROBATCHES
    config.finalize_model_grads_func = distributed.finalize_model_grads
    wrapped = [
        distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(), model)
        for model in models
    ]
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[(microbatch(config, first + index) for index in range(MICROBATCHES)) for _ in models],
        model=wrapped,
        num_microbatches=MICROBATCHES,
        seq_length=16,
        micro_batch_size=2,
    )
    losses = {}
    if reports:
        total, count = sum(report["loss"] for report in reports)
        losses["lm"] = float(total / count)
    for index, loss in enumerate(MTPLossLoggingHelper.tracker.get("loss_values", [])):
        losses[f"mtp {index + 1}"] = float(loss / MICROBATCHES)
    gradients = [(name, parameter.main_grad.clone()) for name, parameter in named_parameters(models)]
    dist.barrier()
    return Step(losses, gradients)


def load_and_step(case):
    start(case)
    return step(loaded(case))


def worst_errors(steps, expected):
    """For each loss and gradient of the single-stage run, the relative error of its worst copy."""
    errors = defaultdict(list)
    for rank, outcome in enumerate(steps):
        reference = expected[rank % len(expected)]
        gradients = dict(reference.gradients)
        for name, loss in outcome.losses.items():
            errors[name].append(abs(loss / reference.losses[name] - 1))
        for name, gradient in outcome.gradients:
            errors[name].append(relative_error(gradient, gradients[name]))
    assert errors.keys() == expected[0].losses.keys() | dict(expected[0].gradients).keys()
    return {name: float(torch.tensor(values).max()) for name, values in errors.items()}


def assert_same_step(steps, expected):
    assert {"lm", "mtp 1"} <= expected[0].losses.keys()
    errors = worst_errors(steps, expected)
    print(f"largest relative error: {max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error <= 1e-5}
