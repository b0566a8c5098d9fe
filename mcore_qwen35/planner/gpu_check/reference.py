"""The model and its MTP head, made of transformers' own modules. Its releases before 5.20 have no head."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

IGNORE = -100
Row = dict[str, list[int]]  # `input_ids`, and `labels` that are not shifted


def keep_transformers_off_the_gpu_kernels() -> None:
    """It takes them where they are installed, even for tensors on the CPU. And they are what is being checked."""
    for package in ("fla", "causal_conv1d"):
        sys.modules[package] = None  # type: ignore[assignment]


def text_config_of(config: dict[str, Any]) -> Any:
    """Returns the language model's part of a config.json, as transformers reads it."""
    from transformers import AutoConfig

    plain = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    return AutoConfig.for_model(**plain).get_text_config()


def _build(auto_class: Any, config: Any, dtype: torch.dtype, experts: str) -> Any:
    from transformers.initialization import no_init_weights

    options = {"experts_implementation": experts} if getattr(config, "num_experts", 0) else {}
    with no_init_weights():
        return auto_class.from_config(config, dtype=dtype, **options).eval()


def one_layer_model(config: Any, layer_type: str, dtype: torch.dtype = torch.float32, experts: str = "eager") -> Any:
    """Returns a model of `layers.0` and `norm`, with weights still to be filled. `run_layers` runs it."""
    from transformers import AutoModel

    config = copy.deepcopy(config)
    config.num_hidden_layers = 1
    config.layer_types = [layer_type]
    config.vocab_size = 1
    config.pad_token_id = None
    model = _build(AutoModel, config, dtype, experts)
    del model.embed_tokens
    return model


def run_layers(model: Any, hidden: Tensor) -> Tensor:
    """Takes and returns [batch, seq, hidden]."""
    return model(inputs_embeds=hidden, use_cache=False).last_hidden_state


def mtp_head(config: Any, dtype: torch.dtype = torch.float32, experts: str = "eager") -> Any:
    """Returns the head, whose parameters have the releases' names without `mtp.`. `run_head` runs it."""
    head = one_layer_model(config, "full_attention", dtype, experts)
    head.pre_fc_norm_embedding = copy.deepcopy(head.norm)
    head.pre_fc_norm_hidden = copy.deepcopy(head.norm)
    head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False, dtype=dtype)
    return head


def run_head(head: Any, hidden: Tensor, embeddings: Tensor) -> Tensor:
    """Pairs the model's normed state t with the embedding of token t + 1. Returns [batch, seq - 1, hidden]."""
    next_embeddings = head.pre_fc_norm_embedding(embeddings[:, 1:])
    states = head.pre_fc_norm_hidden(hidden[:, :-1])
    return run_layers(head, head.fc(torch.cat([next_embeddings, states], dim=-1)))


class _LinearsInFloat32(TorchFunctionMode):
    """A bf16 GEMM sums in fp32 and rounds once. This does the same, and on most CPUs a hundred times sooner."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **(kwargs or {}))
        x, weight = args[:2]  # The model has no bias.
        return F.linear(x.float(), weight.float()).to(x.dtype)


class WholeModel(nn.Module):
    """A model with untied embeddings. Its parameters have a release's names, and are still to be filled."""

    def __init__(self, config: dict[str, Any], dtype: torch.dtype, experts: str = "eager") -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        text_config = text_config_of(config)
        language_model = _build(AutoModelForCausalLM, text_config, dtype, experts)
        self.model = language_model.model
        self.lm_head = language_model.lm_head
        self.mtp = mtp_head(text_config, dtype, experts)

    def logits(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the model's [seq, vocabulary] and the head's [seq - 1, vocabulary], for a row of 2 tokens or more."""
        embeddings = self.model.embed_tokens(ids[None])
        hidden = run_layers(self.model, embeddings)
        drafted = run_head(self.mtp, hidden, embeddings)
        return self.lm_head(hidden[0]), self.lm_head(drafted[0])

    def losses(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Each row is run by itself, with no padding or packing. Both losses are means over all rows' targets."""
        lm_losses = []
        mtp_losses = []
        for row in rows:
            ids = torch.tensor(row["input_ids"], device=self.lm_head.weight.device)
            labels = torch.tensor(row["labels"], device=ids.device)
            lm_logits, mtp_logits = self.logits(ids)
            lm_losses.append(_token_losses(lm_logits[:-1], labels[1:]))
            mtp_losses.append(_token_losses(mtp_logits[:-1], labels[2:]))
        return torch.cat(lm_losses).mean(), torch.cat(mtp_losses).mean()

    def gradients(self, rows: Sequence[Row], mtp_factor: float) -> tuple[float, float, dict[str, Tensor]]:
        """Returns the LM loss, the MTP loss, and each parameter's gradient of their weighted sum."""
        with _LinearsInFloat32():
            lm_loss, mtp_loss = self.losses(rows)
        weights = dict(self.named_parameters())
        gradients = torch.autograd.grad(lm_loss + mtp_factor * mtp_loss, list(weights.values()))
        return lm_loss.item(), mtp_loss.item(), dict(zip(weights, gradients, strict=True))


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")[targets != IGNORE]
