"""Three steps of the real `train` command, with a save and a resume, held against transformers and torch's AdamW.

With Adam's beta1 at 0, the first moment in a checkpoint is the last step's gradient. So what is compared has been
through the optimizer and the checkpoint. Nothing is saved before the second step, since a save gathers the weights and
would hide a fault of the overlapped gather. Every step has the same rows, so a step on stale weights shows in its loss.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mcore_qwen35.hf.table import Naming, weight_table
from tests.support.commands import into, read_checkpoint, read_metrics
from tests.support.compare import with_hugging_face_names
from tests.support.reference import Reference
from tests.support.scenarios import make_run, merged

STEPS, MTP_FACTOR, EPS, BETA2 = 3, 0.1, 1e-2, 0.999
# A step must move the loss by far more than the dtype's tolerance. In fp32 it must be small too: at bf16's rate,
# transformers' own third gradient moves by 1e-3 when its first weights move by one bit.
LEARNING_RATES = {"float32": 1e-4, "bfloat16": 3e-3}
SETTINGS = {
    "mtp": {"loss_scaling_factor": MTP_FACTOR},
    "data": {"shuffle": False},
    # Adam with a tiny epsilon turns rounding noise in a gradient near zero into a whole step.
    "optimizer": {"adam_eps": EPS, "adam_beta1": 0, "adam_beta2": BETA2}
    | {"lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0},
    "megatron": {"moe_aux_loss_coeff": 0},
}
FP32_TOLERANCE = 1e-4
BF16_ALLOWANCE = 3.0
_MOMENT = "optimizer.state.exp_avg."

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Steps:
    losses: list[float]  # each step's in turn: the LM loss, then the drafter's
    gradients: dict[int, Tensors]  # by step, for those after which a checkpoint was written
    weights: Tensors | None = None  # after the last


def our_steps(
    train: Callable[[dict[str, Any]], object], folder: Path, document: dict[str, Any], stops: tuple[int, ...] = (2, 3)
) -> Steps:
    """Launches `train` once for each stop, into `folder`. The gradients have a checkpoint's keys."""
    gradients, rate = {}, {"optimizer": {"lr": LEARNING_RATES[document["model"].get("dtype", "bfloat16")]}}
    for stop in stops:
        train(merged(SETTINGS, rate, document, {"train": {"train_iters": stop}}, into(folder)))
        saved = read_checkpoint(folder)
        gradients[stop] = {key.removeprefix(_MOMENT): saved[key] for key in saved if key.startswith(_MOMENT)}
    losses = [(row["lm_loss"], row["mtp_loss"] or row["dflash_loss"]) for row in read_metrics(folder)]
    return Steps([loss for pair in losses for loss in pair], gradients)


def named_as_transformers(steps: Steps, document: dict[str, Any], theirs: Steps) -> Steps:
    table = weight_table(make_run(document).architecture, Naming.of_tensors(theirs.gradients[1]), True)
    return Steps(steps.losses, {step: with_hugging_face_names(held, table) for step, held in steps.gradients.items()})


def transformers_steps(
    model: Path, rows: list[dict[str, Any]], run_dtype: str, dtype: torch.dtype = torch.float32
) -> Steps:
    """Takes the steps of a run in `run_dtype`, but on the CPU in `dtype`, with fp32 master weights."""
    reference, losses, gradients = Reference(model, dtype), [], {}
    weights = reference.named_parameters()
    masters = {name: weight.detach().float().clone() for name, weight in weights.items()}
    adam = torch.optim.AdamW(masters.values(), LEARNING_RATES[run_dtype], (0.0, BETA2), EPS, weight_decay=0)
    for step in range(1, STEPS + 1):
        *step_losses, gradients[step] = reference.gradients(rows, MTP_FACTOR)
        losses += step_losses
        for name, master in masters.items():
            master.grad = gradients[step][name].float()
        adam.step()
        for name, master in masters.items():
            weights[name].data.copy_(master)
    return Steps(losses, gradients, masters)


def _errors(actual: Tensors, exact: Tensors) -> dict[str, float]:
    errors = {name: (actual[name].float() - tensor).norm() / (tensor.norm() + 1e-30) for name, tensor in exact.items()}
    return {name: float(error.nan_to_num(math.inf, math.inf)) for name, error in errors.items()}


def bf16_limits(narrow: Tensors, exact: Tensors) -> dict[str, float]:
    """For each tensor, from transformers' own bf16 error on it, or on the median tensor where that is larger."""
    errors = _errors(narrow, exact)
    return {name: BF16_ALLOWANCE * max(error, statistics.median(errors.values())) for name, error in errors.items()}


def worst_tensor(actual: Tensors, exact: Tensors, limits: dict[str, float]) -> tuple[str, float]:
    """The one whose relative L2 error is the largest share of its limit, and that error."""
    return max(_errors(actual, exact).items(), key=lambda item: item[1] / limits[item[0]])


def compare(ours: Steps, exact: Steps, loss_limit: float, gradient_limit: float | Steps) -> dict[str, Any]:
    """Returns the largest errors and their limits. As `gradient_limit`, transformers' bf16 steps give `bf16_limits`."""
    worst = []
    for step, gradients in ours.gradients.items():
        wanted = exact.gradients[step]
        if isinstance(gradient_limit, Steps):
            limits = bf16_limits(gradient_limit.gradients[step], wanted)
        else:
            limits = dict.fromkeys(wanted, gradient_limit)
        name, error = worst_tensor(gradients, wanted, limits)
        worst.append({"step": step, "tensor": name, "error": error, "limit": limits[name]})
    gradient = max(worst, key=lambda found: found["error"] / found["limit"])
    loss_error = max(abs(found / wanted - 1) for found, wanted in zip(ours.losses, exact.losses, strict=True))
    return {
        "passed": loss_error <= loss_limit and gradient["error"] <= gradient["limit"],
        "loss_error": loss_error,
        "loss_limit": loss_limit,
        "worst_gradient": gradient,
    }
