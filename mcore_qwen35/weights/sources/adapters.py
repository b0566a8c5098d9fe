"""What a PEFT adapter's config says."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import config_fault
from mcore_qwen35.weights.sources.text_files import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Our exports keep the MTP head and any YaRN beside the adapter, since PEFT has no place for them.
ADAPTER_HEAD = "mtp.safetensors"
ADAPTER_ROPE = "rope_scaling.json"
MERGE_ADVICE = "Merge it with PEFT's merge_and_unload, and name the result."
# With any of these, the adapted weight is not simply W + scale * B @ A.
_NOT_PLAIN = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config")
# These values of `init_lora_weights` change the base model's weights too.
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# transformers' modules under a layer, by our `lora.targets`.
_MODULES = {
    "attention": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
    "gdn": [
        "linear_attn.out_proj",
        "linear_attn.in_proj_qkv",
        "linear_attn.in_proj_z",
        "linear_attn.in_proj_b",
        "linear_attn.in_proj_a",
        "linear_attn.in_proj_qkvz",
        "linear_attn.in_proj_ba",
    ],
    "mlp": [
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
        "mlp.shared_expert.gate_proj",
        "mlp.shared_expert.up_proj",
        "mlp.shared_expert.down_proj",
    ],
}
_Alpha = Annotated[float, Field(gt=0)]


class AdapterConfig(BaseModel):
    """Fields have PEFT's names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str = ""
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], _Alpha] = {}
    target_modules: list[str] | re.Pattern[str] = []
    target_parameters: list[str] = []

    def scale(self, name: str, rank: int) -> float:
        """Returns what B @ A is multiplied by, for the module or parameter of this name."""
        for key, alpha in self.alpha_pattern.items():
            if re.fullmatch(rf"(.*\.)?({key.pattern})", name):
                return alpha / self._divisor(rank)
        return self.lora_alpha / self._divisor(rank)

    def _divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.use_rslora else rank

    def as_lora_section(self, num_layers: int) -> dict[str, Any]:
        """Returns the keys of `lora:` under which the adapter can go on training."""
        rank = max([self.r, *self.rank_pattern.values()])
        alpha = self.lora_alpha * rank / self._divisor(self.r)
        section: dict[str, Any] = {"rank": rank, "alpha": alpha, "dropout": self.lora_dropout}
        targets = self._lora_targets(num_layers)
        if targets:
            section["targets"] = targets
        return section

    def _lora_targets(self, num_layers: int) -> list[str]:
        """Returns our `lora.targets` that cover the modules and parameters which the adapter changes."""
        layers = []
        for prefix in ("model.", "model.language_model."):
            layers += [f"{prefix}layers.{index}." for index in range(num_layers)]
        targets = []
        for target, modules in _MODULES.items():
            if any(self._adapts(layer + module) for layer in layers for module in modules):
                targets.append(target)
        if any(name.endswith(("gate_up_proj", "down_proj")) for name in self.target_parameters):
            targets.append("experts")
        return targets

    def _adapts(self, module: str) -> bool:
        if isinstance(self.target_modules, list):
            return any(f".{module}".endswith(f".{name}") for name in self.target_modules)
        return bool(self.target_modules.fullmatch(module))


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Reads the config in an adapter's folder, and refuses any method but plain LoRA."""
    file = folder / ADAPTER_CONFIG
    written = read_json_object(file, "The adapter")
    values = {name: value for name, value in written.items() if value is not None}
    unsupported = _unsupported_key(values)
    if unsupported:
        shown = repr(values[unsupported])[:40]
        raise UserError(f"{file}: {unsupported} is {shown}, and only plain LoRA is read. {MERGE_ADVICE}")
    try:
        return AdapterConfig.model_validate(values)
    except ValidationError as error:
        raise config_fault(error, f"{file}: ") from None


def _unsupported_key(values: dict[str, Any]) -> str | None:
    for name in _NOT_PLAIN:
        if values.get(name):
            return name
    if values.get("peft_type", "LORA") != "LORA":
        return "peft_type"
    if str(values.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE):
        return "init_lora_weights"
    return None
