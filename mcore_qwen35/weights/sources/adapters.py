"""What a PEFT adapter's config says."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import config_fault
from mcore_qwen35.weights.sources.text_files import read_json_object

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Our exports keep the MTP head and any YaRN beside the adapter, since PEFT has no place for them.
ADAPTER_HEAD, ADAPTER_ROPE = "mtp.safetensors", "rope_scaling.json"
MERGE_ADVICE = "Merge it with PEFT's merge_and_unload, and name the result."
# With any of these, the adapted weight is more than the base's plus a product of two factors.
_NOT_PLAIN = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config")
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# transformers' modules under a layer, by our `lora.targets`.
_MODULES = {
    "attention": [f"self_attn.{name}_proj" for name in "qkvo"],
    "gdn": ["linear_attn.out_proj", *(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba"))],
    "mlp": [f"mlp.{within}{name}_proj" for within in ("", "shared_expert.") for name in ("gate", "up", "down")],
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
        """Returns the factor on the product for the module or parameter of this name."""
        own = (alpha for key, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", name))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def as_lora_section(self, num_layers: int) -> dict[str, Any]:
        """Returns the keys of `lora:` under which the adapter can go on training."""
        rank = max([self.r, *self.rank_pattern.values()])
        layers = [f"model.{wrap}layers.{index}." for wrap in ("", "language_model.") for index in range(num_layers)]
        targets = [
            target
            for target, modules in _MODULES.items()
            if any(self._targets(layer + module) for layer in layers for module in modules)
        ] + ["experts"] * any(name.endswith(("gate_up_proj", "down_proj")) for name in self.target_parameters)
        alpha = self.lora_alpha * rank / (math.sqrt(self.r) if self.use_rslora else self.r)
        return {"rank": rank, "alpha": alpha, "dropout": self.lora_dropout} | ({"targets": targets} if targets else {})

    def _targets(self, module: str) -> bool:
        if isinstance(self.target_modules, list):
            return any(f".{module}".endswith(f".{name}") for name in self.target_modules)
        return bool(self.target_modules.fullmatch(module))


def read_adapter_config(folder: Path) -> AdapterConfig:
    file = folder / ADAPTER_CONFIG
    values = {name: value for name, value in read_json_object(file, "The adapter").items() if value is not None}
    unsupported = [name for name in _NOT_PLAIN if values.get(name)]
    unsupported += ["peft_type"] * (values.get("peft_type", "LORA") != "LORA")
    unsupported += ["init_lora_weights"] * str(values.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE)
    for name in unsupported:
        raise UserError(f"{file}: {name} is {repr(values[name])[:40]}, and only plain LoRA is read. {MERGE_ADVICE}")
    try:
        return AdapterConfig.model_validate(values)
    except ValidationError as error:
        raise config_fault(error, f"{file}: ") from None
