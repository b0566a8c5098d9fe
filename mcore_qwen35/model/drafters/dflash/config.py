"""A DFlash drafter, as its published config.json describes it."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, config_fault, require_values
from mcore_qwen35.model.drafters.dflash.settings import BlockSize, Depth, DflashSection, Width

# transformers builds the layers from the top level, whatever dflash_config says.
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("head_dim", "num_attention_heads", "num_key_value_heads"),
)
_ONLY: dict[str, tuple[Any, ...]] = {
    "model_type": ("qwen3",),
    "attention_bias": (False,),
    "input_embedding_scale": (1.0,),
    "output_multiplier": (1.0,),
    "final_logit_softcapping": (0,),
    "partial_rotary_factor": (1.0,),
    "use_swa": (False,),
}
# These keys are checked only in a config from elsewhere, so that a checkpoint which holds one still opens.
_ONLY_IN_PUBLISHED: dict[str, tuple[Any, ...]] = {
    # With either, the anchor's own slot predicts the next token, so every slot's target moves by one.
    "sample_from_anchor": (False,),
    "query_zero_predicts_next": (False,),
    "use_aux_hidden_state": (True,),
    "mlp_bias": (False,),
    "attention_sink_bias": (False,),
}
_READ_AT_EITHER_LEVEL = ("num_target_layers", "draft_vocab_size")  # beside the fields of `DFlashConfig`
_READ_BY_THE_LAYERS = (
    *("hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "is_causal", "vocab_size"),
    *("dflash_config", "quantization_config"),
)
# They describe the file, or how the drafter was trained or is run. So does any key that begins with an underscore.
_WITHOUT_EFFECT = (
    *("auto_map", "dtype", "torch_dtype", "transformers_version", "transformers_weights", "name_or_path"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "use_cache", "attn_implementation"),
    *("initializer_range", "attention_dropout", "num_anchors", "loss_decay_gamma", "pretraining_tp"),
    *("id2label", "label2id", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("is_encoder_decoder", "problem_type", "tokenizer_class", "selector_loss_alpha"),
)


class DFlashConfig(BaseModel):
    model_config = ConfigDict(frozen=True)
    architecture: ClassVar[str] = "DFlashDraftModel"

    config: dict[str, Any]  # all of config.json
    hidden_size: Width
    vocab_size: Width
    target_layer_ids: tuple[int, ...] = Field(min_length=1)  # in the order in which `fc` reads them
    block_size: BlockSize = 16
    mask_token_id: NonNegativeInt
    num_hidden_layers: Depth
    intermediate_size: Width
    head_dim: Width = 128
    num_attention_heads: Width
    num_key_value_heads: Width

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each tensor's shape, by its published name."""
        hidden = self.hidden_size
        width = self.intermediate_size
        dim = self.head_dim
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (self.num_attention_heads * dim, hidden),
            "self_attn.k_proj": (self.num_key_value_heads * dim, hidden),
            "self_attn.v_proj": (self.num_key_value_heads * dim, hidden),
            "self_attn.q_norm": (dim,),
            "self_attn.k_norm": (dim,),
            "self_attn.o_proj": (hidden, self.num_attention_heads * dim),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (width, hidden),
            "mlp.up_proj": (width, hidden),
            "mlp.down_proj": (hidden, width),
        }
        modules = {"fc": (hidden, len(self.target_layer_ids) * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
        for index in range(self.num_hidden_layers):
            modules |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in modules.items()}

    def check_sizes(self, where: str) -> None:
        """Refuses sizes that don't fit one another. `where` stands before a key in a message."""
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise UserError(
                f"{where}num_attention_heads ({self.num_attention_heads}) must be a multiple of num_key_value_heads "
                f"({self.num_key_value_heads}), and head_dim ({self.head_dim}) must be even."
            )


def read_config(config: dict[str, Any], kind: type[DFlashConfig], model: Architecture, where: str) -> DFlashConfig:
    """Reads a drafter's config.json, and checks it against the model. `where` stands before a key in a message."""
    nested = config.get("dflash_config")
    if not isinstance(nested, dict):
        raise UserError(f"{where}dflash_config is missing, so this is no DFlash drafter in the published format.")
    of_layers = {name: config[name] for name in _LAYER_KEYS if name in config}
    merged = config | nested | of_layers  # Published drafters have `block_size` at either level.
    fields = {name: value for name, value in merged.items() if value is not None}
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    require_values(fields, {"architectures": ([kind.architecture],)}, where)
    require_values(fields | (rope if isinstance(rope, dict) else {}), _ONLY, where)
    try:
        drafter = kind.model_validate(fields | {"config": config})
    except ValidationError as error:
        raise config_fault(error, where) from None
    _check_fits_model(drafter, model, fields.get("num_target_layers", model.num_layers), where)
    drafter.check_sizes(where)
    return drafter


def _check_fits_model(drafter: DFlashConfig, model: Architecture, num_target_layers: Any, where: str) -> None:
    for name in ("hidden_size", "vocab_size"):
        if getattr(drafter, name) != getattr(model, name):
            raise UserError(
                f"{where}{name} is {getattr(drafter, name)}, and the model's is {getattr(model, name)}: the drafter "
                "was made for another model. Use one that was made for this, or train one with train.trainable: dflash."
            )
    outside = [layer for layer in drafter.target_layer_ids if not 0 <= layer < model.num_layers]
    if outside:
        raise UserError(
            f"{where}target_layer_ids holds {outside[0]}, and the model's layers are 0 to {model.num_layers - 1}. "
            "Id i is the output of zero-based decoder layer i."
        )
    if num_target_layers != model.num_layers:
        raise UserError(
            f"{where}num_target_layers is {num_target_layers}, and the model has {model.num_layers} layers: "
            "the drafter was made for another model."
        )
    if drafter.mask_token_id >= model.vocab_size:
        raise UserError(f"{where}mask_token_id is {drafter.mask_token_id}; it must be below {model.vocab_size}.")


def refuse_unknown_keys(drafter: DFlashConfig, where: str) -> None:
    """Checks a published config. Successors of DFlash reuse its format, with new keys that change the computation."""
    config = drafter.config
    nested = config["dflash_config"]
    sizes = type(drafter).model_fields.keys() - {"config", "vocab_size"}
    known = {"architectures", *sizes, *_ONLY, *_ONLY_IN_PUBLISHED, *_READ_AT_EITHER_LEVEL, *_WITHOUT_EFFECT}
    levels = [(config, "", known.union(_READ_BY_THE_LAYERS)), (nested, "dflash_config.", known | {"causal"})]
    for level, prefix, known_here in levels:
        given = {name: value for name, value in level.items() if value is not None}
        require_values(given, _ONLY_IN_PUBLISHED | {"draft_vocab_size": (config["vocab_size"],)}, where + prefix)
        for name, value in given.items():
            repeats_top_level = level is nested and config.get(name) == value
            if not (name in known_here or name.startswith("_") or repeats_top_level):
                raise UserError(
                    f"{where}{prefix}{name} is {repr(value)[:40]}. That key is not known here, and may change what the "
                    "drafter computes. If it doesn't, remove it from a copy of config.json."
                )


def _default_layers(count: int) -> list[int]:
    """Returns layers that are evenly spread, as the published drafters' are."""
    if count >= 8:
        first = 1
        last = count - 3
    else:
        first = 0
        last = max(0, count - 2)
    return sorted({round(first + index * (last - first) / 4) for index in range(5)})


def new_config(section: DflashSection, model: Architecture, text: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json of a new drafter. `text` is the language model's part of the model's config."""
    depth = section.num_hidden_layers or min(5, model.num_layers)
    head_dim = section.head_dim or min(128, model.head_dim)
    heads = section.num_attention_heads or max(1, model.hidden_size // head_dim)
    kv_heads = section.num_key_value_heads or max(count for count in range(1, 9) if heads % count == 0)
    block_size = section.block_size or 16
    # Readers differ in where they look for block_size and rope_theta, so each stands in both places.
    return {
        "architectures": [DFlashConfig.architecture],
        "model_type": "qwen3",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": section.intermediate_size or 3 * model.hidden_size,
        "num_hidden_layers": depth,
        "layer_types": ["full_attention"] * depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": model.rms_norm_eps,
        "max_position_embeddings": text.get("max_position_embeddings") or 32768,
        "rope_theta": model.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "tie_word_embeddings": False,
        "block_size": block_size,
        "num_target_layers": model.num_layers,
        "dflash_config": {
            "block_size": block_size,
            "mask_token_id": model.vocab_size - 1 if section.mask_token_id is None else section.mask_token_id,
            "target_layer_ids": section.target_layer_ids or _default_layers(model.num_layers),
        },
    }
