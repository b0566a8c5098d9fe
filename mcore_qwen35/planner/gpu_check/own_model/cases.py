"""Compares each stage's output, and both losses, with transformers'.

transformers runs each layer twice. On its own hidden states it goes on to the losses. On the states that our stage was
given, it shows that one layer's error apart from those of the layers before.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from mcore_qwen35.console import note, progress_bar
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.machine import Machine
from mcore_qwen35.planner.gpu_check.own_model.ours import output_file
from mcore_qwen35.planner.gpu_check.own_model.theirs import TheirParts
from mcore_qwen35.planner.gpu_check.reference import run_head, run_layers
from mcore_qwen35.planner.gpu_check.report import Case, Findings
from mcore_qwen35.trainer.data.chat.tokenizer import has_tokenizer, load_tokenizer
from mcore_qwen35.trainer.runtime.failures.causes import in_units
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.hf.tensor_files import list_tensors
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks
from mcore_qwen35.weights.sources.models import ModelSource, locate_model

_ROWS = 2
_SEQ_LENGTH = 256  # Most tokens then depend on a state that an earlier chunk of 64 has passed on.
_ROOM_FOR_ACTIVATIONS = 1.2


@dataclass(frozen=True)
class _Limits:
    """Limits on relative errors. Rounding sends some tokens to another expert, so only a share must meet them."""

    share_of_tokens: float  # that must be within `layer`
    layer: float
    loss: float


_LIMITS = {"float32": _Limits(0.99, 1e-4, 1e-3), "bfloat16": _Limits(0.5, 2**-5, 2**-6)}


@dataclass(frozen=True)
class _Model:
    source: ModelSource
    architecture: Architecture
    weights: HuggingFaceWeights
    has_head: bool
    tokens: Tensor  # [rows, seq]

    @property
    def layout(self) -> str:
        return "E|" + "t|" * self.architecture.num_layers + ("m|L" if self.has_head else "L")


def list_model_cases(name: str, machine: Machine, launcher: Launcher) -> list[Case]:
    """Opens the model that `name` names, and refuses it now if it can't be checked."""
    model = _open(name)
    fp32_bytes = 4 * _largest_part(model.weights) * _ROOM_FOR_ACTIVATIONS
    free_bytes = psutil.virtual_memory().available
    if fp32_bytes > free_bytes:
        raise UserError(
            f"--model: one layer of {name} needs {in_units(fp32_bytes)} of host memory in fp32, "
            f"and {in_units(free_bytes)} are free."
        )
    cases = []
    dtypes = ["float32"] if machine.place == "cpu" else ["float32", "bfloat16"]
    for dtype in dtypes:
        needed = fp32_bytes if dtype == "float32" else fp32_bytes / 2
        skip_reason = None
        if machine.gpu_bytes and needed > machine.gpu_bytes:
            skip_reason = f"one layer needs {in_units(needed)} of the GPU in {dtype} (--cpu needs none)"
        cases.append(Case(f"model: {dtype}", partial(_check, model, dtype, launcher), skip_reason, runs_alone=True))
    return cases


def _open(name: str) -> _Model:
    source = locate_model(name, key="--model")
    if source.kind == "checkpoint":
        raise UserError(f"--model: transformers can't read the checkpoint {name}. Export it, and name the export.")
    if not source.has_weights:
        raise UserError(f"--model: {name} has no weights. Name a folder with .safetensors files, or a Hub id.")
    architecture = read_architecture(source.config, name)
    folder = source.weights_folder()
    pass_answers_to_ranks()
    stored = list_tensors(folder)
    has_head = any(tensor.startswith(MTP_PREFIX) for tensor in stored)
    if not has_head:
        note(f"{name} has no MTP head, so only the LM loss is compared.")
    weights = HuggingFaceWeights(folder, source.config, architecture, has_head, source.adapter, stored)
    return _Model(source, architecture, weights, has_head, _tokens(source, architecture.vocab_size))


def _tokens(source: ModelSource, vocabulary: int) -> Tensor:
    count = _ROWS * _SEQ_LENGTH
    if has_tokenizer(source.tokenizer_folder):
        note("The rows are English prose from Python's manual.")
        text = " ".join((topics["execmodel"] + topics["objects"]).split())
        ids = load_tokenizer(source.tokenizer_folder).encode(text, add_special_tokens=False)[:count]
        if len(ids) < count or max(ids) >= vocabulary:
            raise UserError(f"--model: the tokenizer in {source.tokenizer_folder} doesn't fit the model's vocabulary.")
    else:
        note(f"{source.name} has no tokenizer, so the rows are random tokens, and the losses will be high.")
        ids = random.Random(0).choices(range(vocabulary), k=count)
    return torch.tensor(ids).view(_ROWS, _SEQ_LENGTH)


def _largest_part(weights: HuggingFaceWeights) -> int:
    """Returns the elements of the largest stage. The head's holds a layer and the embedding."""
    sizes = {name: math.prod(weight.shape) for name, weight in weights.weights.items()}
    prefix = weights.naming.prefix
    first_layer = sum(size for name, size in sizes.items() if name.startswith(f"{prefix}layers.0."))
    return first_layer + sizes[f"{prefix}embed_tokens.weight"]


def _check(model: _Model, dtype: str, launcher: Launcher) -> Findings:
    folder = launcher.new_folder()
    stages = model.layout.count("|") + 1
    note(f"Running our {stages} stages in {dtype}, one at a time, and then transformers' layers")
    arguments = {"model": model.source.name, "layout": model.layout, "dtype": dtype, "rows": model.tokens.tolist()}
    our_losses = launcher.task("own_model.ours", arguments | {"folder": str(folder)}, timeouts=stages)
    limits = _LIMITS[dtype]
    with torch.no_grad(), progress_bar("transformers' layers", model.architecture.num_layers) as advance:
        errors, their_losses = _run_transformers(model, folder, limits.share_of_tokens, advance)

    losses: dict[str, dict[str, Any]] = {}
    for name, ours, theirs in zip(("lm_loss", "mtp_loss"), our_losses, their_losses, strict=False):
        losses[name] = {"ours": ours, "transformers": theirs, "agrees": abs(ours - theirs) <= limits.loss * theirs}
    summary = "; ".join(
        f"{name} {loss['ours']:.5f}, and {loss['transformers']:.5f} in transformers" for name, loss in losses.items()
    )
    first_to_differ = next((part for part, error in errors.items() if error > limits.layer), None)
    if first_to_differ:
        error = errors[first_to_differ]
        summary += f". The first to differ is {first_to_differ}, by {error:.1e} (limit {limits.layer:.1e})"
    elif not all(loss["agrees"] for loss in losses.values()):
        first_to_differ = "the output projection and loss"
        summary += f". Every layer agrees, so the first to differ is {first_to_differ} (limit {limits.loss:.1e})"
    else:
        summary += f". No layer differs by more than {max(errors.values()):.1e} (limit {limits.layer:.1e})"
    figures = {"layout": model.layout, "losses": losses, "first_to_differ": first_to_differ, "errors": errors}
    return Findings(first_to_differ is None, summary, figures)


def _run_transformers(
    model: _Model, our_outputs: Path, share_of_tokens: float, advance: Callable[[int], None]
) -> tuple[dict[str, float], list[float]]:
    """Returns the error of each of our stages in order, by the name of what it holds, and transformers' losses."""

    def ours(stage: int) -> Tensor:
        return load_file(output_file(our_outputs, stage))["states"].float()

    def error(found: Tensor, exact: Tensor) -> float:
        by_token = (found - exact).norm(dim=-1) / (exact.norm(dim=-1) + 1e-30)
        return float(by_token.quantile(share_of_tokens)) if by_token.isfinite().all() else math.inf

    parts = TheirParts(model.source.config, model.weights.weights, model.weights.naming.prefix)
    layers = model.architecture.num_layers
    embeddings = parts.embeddings(model.tokens)
    errors = {"the embedding": error(ours(0), embeddings)}
    hidden = embeddings
    for index in range(layers):
        # With a head, our last decoder stage holds the final norm. Without one, the loss's stage does.
        with_final_norm = model.has_head and index == layers - 1
        layer = parts.layer(index, with_final_norm)
        suffix = ", with the final norm" if with_final_norm else ""
        name = f"layer {index} ({parts.config.layer_types[index]}{suffix})"
        errors[name] = error(ours(index + 1), run_layers(layer, ours(index)))
        hidden = run_layers(layer, hidden)
        del layer
        advance(1)
    if not model.has_head:
        normed = parts.final_norm()(hidden)
        lm_loss = _loss(normed, parts.output_weight(), model.tokens[:, 1:])
        return errors, [lm_loss]
    head = parts.head()
    errors["the MTP head"] = error(ours(layers + 1)[:, :-1], run_head(head, ours(layers), embeddings))
    drafted = run_head(head, hidden, embeddings)
    del head
    weight = parts.output_weight()
    lm_loss = _loss(hidden, weight, model.tokens[:, 1:])
    mtp_loss = _loss(drafted, weight, model.tokens[:, 2:])
    return errors, [lm_loss, mtp_loss]


def _loss(states: Tensor, weight: Tensor, targets: Tensor) -> float:
    logits = states[:, : targets.shape[1]] @ weight.T
    return float(F.cross_entropy(logits.flatten(0, 1), targets.flatten()))
