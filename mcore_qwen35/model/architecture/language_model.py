"""The whole model, as a Hugging Face config describes it. Nothing here depends on a layout."""

from typing import Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.rope import Yarn, read_yarn, rope_of, rope_type, with_rope_scaling
from mcore_qwen35.model.architecture.values import problem_of

LayerType = Literal["linear_attention", "full_attention"]
MAX_LAYERS = 1024

_MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")

# Keys that would make another model if they had another value.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "attn_output_gate": (True,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "use_sliding_window": (False,),
    "mtp_num_hidden_layers": (0, 1),
    "mtp_use_dedicated_embeddings": (False,),
    "rope_type": ("default", "yarn"),
}


class Experts(BaseModel):
    model_config = ConfigDict(frozen=True)

    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    router_aux_loss_coef: NonNegativeFloat = 0.001


class Architecture(BaseModel):
    """Fields have transformers' names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    # Every model that we train has one. The planner is also held against published runs of Qwen3, which doesn't.
    has_attention_gate: ClassVar[bool] = True

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    layer_types: tuple[LayerType, ...] = Field(min_length=1)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt = 256
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    intermediate_size: PositiveInt | None = None  # dense models
    experts: Experts | None = None
    tie_word_embeddings: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    yarn: Yarn | None = None
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    attention_dropout: float = Field(0.0, ge=0, lt=1)
    initializer_range: PositiveFloat = 0.02

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def padded_vocab_size(self, tp: int) -> int:
        """Returns the rows that TP splits. If some must be added, each rank gets a multiple of 16, for fast GEMMs."""
        if self.vocab_size % tp == 0:
            return self.vocab_size
        padding = -self.vocab_size % (16 * tp)
        return self.vocab_size + padding


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's part of a wrapped config, or all of a flat one."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def read_architecture(config: dict[str, Any], where: str) -> Architecture:
    """Reads a wrapped or flat config of Qwen3.5, 3.6, 3.8 or Qwen3-Next. `where` names it in a message."""
    model_type = config.get("model_type")
    if model_type not in _MODEL_TYPES:
        raise UserError(f"{where}: model_type is {model_type!r}; the supported ones are {', '.join(_MODEL_TYPES)}.")
    fields = {key: value for key, value in text_config(with_rope_scaling(config)).items() if value is not None}
    rope = rope_of(fields)
    if not isinstance(rope, dict):
        raise UserError(f"{where}: rope_parameters must be an object; it is {rope!r}.")
    fields |= rope | {"rope_type": rope_type(rope)}
    require_values(fields, _ONLY, f"{where}: ")
    if fields["rope_type"] != "yarn" and (rope.get("type") == "yarn" or rope.get("factor") not in (None, 1)):
        raise UserError(f"{where}: rope_type is 'default', so the keys of YaRN would be ignored. Make it 'yarn'.")
    # As in transformers, the outer config decides whether a wrapped model ties its embeddings.
    fields["tie_word_embeddings"] = config.get("tie_word_embeddings", fields.get("tie_word_embeddings", False))
    fields["layer_types"] = _layer_types(fields, where)
    fields["yarn"] = read_yarn(fields)
    if "moe" in model_type or model_type == "qwen3_next":
        fields |= {"experts": dict(fields), "intermediate_size": None}
    elif "intermediate_size" not in fields:
        raise UserError(f"{where}: intermediate_size is missing.")
    try:
        architecture = Architecture.model_validate(fields)
    except ValidationError as error:
        raise config_fault(error, f"{where}: ") from None
    _check_sizes(architecture, where)
    return architecture


def trained_positions(config: dict[str, Any], model: Architecture) -> int | None:
    """Returns the length of the longest sequence that the model is made for, if its config says."""
    stated = text_config(config).get("max_position_embeddings")
    stretched = int(model.yarn.factor * model.yarn.original_max_position_embeddings) if model.yarn else 0
    return max(stated if isinstance(stated, int) else 0, stretched) or None


def require_values(fields: dict[str, Any], only: dict[str, tuple[Any, ...]], before: str) -> None:
    """Refuses a field that has none of the values that `only` allows it. `before` begins the message."""
    for key, allowed in only.items():
        if fields.get(key, allowed[0]) not in allowed:
            raise UserError(f"{before}{key} is {fields[key]!r}; only {' or '.join(map(repr, allowed))} is supported.")


def config_fault(error: ValidationError, before: str) -> UserError:
    """Returns the error to raise for the first fault that pydantic found in a config. `before` begins the message."""
    first = error.errors()[0]
    key = [part for part in first["loc"] if isinstance(part, str)][-1]
    problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r}: {problem_of(first)}"
    return UserError(f"{before}{key} {problem}.")


def _layer_types(fields: dict[str, Any], where: str) -> Any:
    count = fields.get("num_hidden_layers")
    interval = fields.get("full_attention_interval", 4)
    if not isinstance(count, int) or not 1 <= count <= MAX_LAYERS:
        raise UserError(
            f"{where}: num_hidden_layers is {count!r}; it must be an integer, up to the limit of {MAX_LAYERS}."
        )
    if "layer_types" in fields:
        if not isinstance(fields["layer_types"], list) or len(fields["layer_types"]) != count:
            raise UserError(f"{where}: layer_types must list num_hidden_layers ({count}) layers.")
        return fields["layer_types"]
    if not isinstance(interval, int) or interval < 1:
        raise UserError(f"{where}: full_attention_interval is {interval!r}; it must be a positive whole number.")
    return ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]


def _check_sizes(model: Architecture, where: str) -> None:
    for many, few in (
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ):
        if getattr(model, many) % getattr(model, few):
            raise UserError(
                f"{where}: {many} ({getattr(model, many)}) is no multiple of {few} ({getattr(model, few)})."
            )
    if model.rotary_dim % 2 or not model.rotary_dim:
        raise UserError(
            f"{where}: head_dim * partial_rotary_factor is {model.rotary_dim}; it must be even and above 0."
        )
    if model.experts and model.experts.num_experts_per_tok > model.experts.num_experts:
        raise UserError(f"{where}: num_experts_per_tok is above num_experts ({model.experts.num_experts}).")
