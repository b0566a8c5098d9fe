"""Three steps of the real `train` command, with a save and a resume, compared with transformers and torch's AdamW.

With Adam's beta1 at 0, the first moment in a checkpoint is the last step's gradient. So what is compared has been
through the optimizer and the checkpoint. Nothing is saved before the second step, since a save gathers the weights and
would hide a fault of the overlapped gather. Every step has the same rows, so a step on stale weights shows in its loss.
"""

import contextlib
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.kernel_check.comparison import relative_error
from mcore_qwen35.planner.gpu_check.reference import Row, WholeModel
from mcore_qwen35.planner.gpu_check.report import Findings
from mcore_qwen35.planner.gpu_check.samples import Config, merged
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.table import Naming, hugging_face_shapes, weight_table
from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint

STEPS = 3
MTP_FACTOR = 0.1
_BETA2 = 0.999
# Adam with a tiny epsilon turns rounding noise in a gradient near zero into a whole step.
ADAM_EPS = 1e-2
# A step must move the loss by far more than the dtype's limit. In fp32 it must be small too: at bf16's rate,
# transformers' own third gradient moves by 1e-3 when its first weights move by one bit.
LEARNING_RATES = {"float32": 1e-4, "bfloat16": 3e-3}
SETTINGS: Config = {
    "mtp": {"loss_scaling_factor": MTP_FACTOR},
    "data": {"shuffle": False},
    "optimizer": {"adam_eps": ADAM_EPS, "adam_beta1": 0, "adam_beta2": _BETA2, "weight_decay": 0, "clip_grad": 0},
    "megatron": {"moe_aux_loss_coeff": 0},
}
FP32_LIMIT = 1e-4
LOSS_LIMITS = {"float32": FP32_LIMIT, "bfloat16": 2**-7, "FP8": 2**-4}
_TIMES_THEIR_BF16_ERROR = 3.0
_SMALL_TENSOR = 32  # elements
_MOMENT = "optimizer.state.exp_avg."

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Steps:
    losses: list[float]  # each step's in turn: the LM loss, then the drafter's
    gradients: dict[int, Tensors]  # by step, for those after which a checkpoint was written
    weights: Tensors | None = None  # after the last


def our_steps(train: Callable[[Config], object], folder: Path, config: Config, stops: Sequence[int] = (2, 3)) -> Steps:
    """Calls `train` once for each stop, with `folder` as its output. The gradients have a checkpoint's keys."""
    rate: Config = {"optimizer": {"lr": LEARNING_RATES[config["model"].get("dtype", "bfloat16")]}}
    gradients = {}
    for stop in stops:
        train(merged(SETTINGS, rate, config, {"train": {"train_iters": stop}, "output": {"dir": str(folder)}}))
        gradients[stop] = _first_moments(folder)
    losses = []
    for row in read_metrics(folder):
        losses += [row["lm_loss"], row["mtp_loss"] or row["dflash_loss"]]
    return Steps(losses, gradients)


def read_metrics(output_dir: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def _first_moments(output_dir: Path) -> Tensors:
    checkpoint = newest_checkpoint(output_dir)
    assert checkpoint
    moments = {}
    with contextlib.closing(CheckpointTensors(checkpoint.folder)) as stored:
        for key, entry in stored.index.items():
            if key.startswith(_MOMENT):
                moment = torch.empty(entry["shape"], dtype=torch.float32)
                stored.read_into(key, Box.whole(moment.shape), moment)
                moments[key.removeprefix(_MOMENT)] = moment
    return moments


def named_as_transformers(ours: Steps, model: Architecture, theirs: Steps) -> Steps:
    """Returns `ours` with its gradients converted to the Hugging Face names and shapes that `theirs` has."""
    table = weight_table(model, Naming.of_tensors(theirs.gradients[1]), mtp=True)
    renamed = {}
    for step, gradients in ours.gradients.items():
        shapes = hugging_face_shapes(table)
        renamed[step] = {name: torch.full(shape, torch.nan, dtype=torch.float32) for name, shape in shapes.items()}
        for key, entry in table.items():
            whole = Box.whole(entry.shape)
            for part, name, place in entry.links(whole):
                target = renamed[step][name]
                target[place.inside(Box.whole(shapes[name]))] = gradients[key][part.inside(whole)]
    return Steps(ours.losses, renamed)


def transformers_steps(reference: WholeModel, rows: Sequence[Row], run_dtype: str) -> Steps:
    """Takes the steps of a run in `run_dtype`, but in the reference's own dtype, with fp32 master weights."""
    weights = dict(reference.named_parameters())
    masters = {name: weight.detach().float().clone() for name, weight in weights.items()}
    lr = LEARNING_RATES[run_dtype]
    adam = torch.optim.AdamW(masters.values(), lr=lr, betas=(0.0, _BETA2), eps=ADAM_EPS, weight_decay=0)
    losses = []
    gradients = {}
    for step in range(1, STEPS + 1):
        lm_loss, mtp_loss, gradients[step] = reference.gradients(rows, MTP_FACTOR)
        losses += [lm_loss, mtp_loss]
        for name, master in masters.items():
            master.grad = gradients[step][name].float()
        adam.step()
        for name, master in masters.items():
            weights[name].data.copy_(master)
    return Steps(losses, gradients, masters)


def compare(ours: Steps, exact: Steps, loss_limit: float, gradient_limit: float | Steps) -> Findings:
    """Says whether our losses and gradients are close enough to the reference's.

    Args:
        ours: Our run.
        exact: The reference's run, with the same tensor names.
        loss_limit: The largest relative error that a loss may have.
        gradient_limit: The same for a gradient. Or transformers' own run in bf16, whose errors then give each tensor a
            limit of its own.
    """
    loss_errors = [abs(found / wanted - 1) for found, wanted in zip(ours.losses, exact.losses, strict=True)]
    loss_error = max(math.inf if math.isnan(error) else error for error in loss_errors)
    entries: list[dict[str, Any]] = []
    for step, found in ours.gradients.items():
        wanted = exact.gradients[step]
        if isinstance(gradient_limit, Steps):
            found = _with_small_tensors_pooled(found)
            wanted = _with_small_tensors_pooled(wanted)
            limits = _bf16_limits(_with_small_tensors_pooled(gradient_limit.gradients[step]), wanted)
        else:
            limits = dict.fromkeys(wanted, gradient_limit)
        for name, limit in limits.items():
            error = relative_error(found[name], wanted[name])
            entries.append({"step": step, "tensor": name, "error": error, "limit": limit})
    worst = max(entries, key=lambda entry: entry["error"] / entry["limit"])
    summary = (
        f"losses differ by {loss_error:.1e} (limit {loss_limit:.1e}); the gradient nearest to its limit by "
        f"{worst['error']:.1e} (limit {worst['limit']:.1e}; {worst['tensor']}, step {worst['step']})"
    )
    passed = loss_error <= loss_limit and worst["error"] <= worst["limit"]
    return Findings(passed, summary, {"loss_error": loss_error, "loss_limit": loss_limit, "worst_gradient": worst})


def _with_small_tensors_pooled(tensors: Tensors) -> Tensors:
    """The ratio of two rounding errors means little over a few elements. The fp32 cases check those one by one."""
    small = sorted(name for name, tensor in tensors.items() if tensor.numel() <= _SMALL_TENSOR)
    pooled = {name: tensor for name, tensor in tensors.items() if name not in small}
    pooled["the smallest tensors together"] = torch.cat([tensors[name].float().flatten() for name in small])
    return pooled


def _bf16_limits(their_bf16: Tensors, exact: Tensors) -> dict[str, float]:
    """A tensor's limit follows transformers' own bf16 error on it, or on the median tensor where that is larger."""
    errors = {name: relative_error(their_bf16[name], tensor) for name, tensor in exact.items()}
    median = statistics.median(errors.values())
    return {name: _TIMES_THEIR_BF16_ERROR * max(error, median) for name, error in errors.items()}
