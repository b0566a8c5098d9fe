"""A DFlash drafter, as its published config.json describes it."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from mcore_qwen35.config.architecture import Architecture, config_fault, require_values, text_config
from mcore_qwen35.config.checkpoint_folder import newest_checkpoint
from mcore_qwen35.config.dflash_section import BlockSize, Depth, DflashSection, Width
from mcore_qwen35.config.model_source import could_be_hub_id, fetch
from mcore_qwen35.config.text_files import read_json_object
from mcore_qwen35.errors import UserError

ARCHITECTURE = "DFlashDraftModel"
CONVENTION = "Id i is the output of zero-based decoder layer i"
_SHAPE_KEYS = DflashSection.model_fields.keys() - {"path", "num_anchors", "loss", "loss_decay_gamma"}
# transformers builds the layers from the top level, whatever dflash_config says.
_LAYER_KEYS = {"hidden_size", *_SHAPE_KEYS} - {"target_layer_ids", "block_size", "mask_token_id"}
_ONLY: dict[str, tuple[Any, ...]] = {
    "architectures": ([ARCHITECTURE],),
    "model_type": ("qwen3",),
    "attention_bias": (False,),
    "input_embedding_scale": (1.0,),
    "output_multiplier": (1.0,),
    "final_logit_softcapping": (0,),
    "partial_rotary_factor": (1.0,),
    "use_swa": (False,),
}


class Drafter(BaseModel):
    model_config = ConfigDict(frozen=True)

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

    def __str__(self) -> str:
        return (
            f"{self.size:,} parameters in {self.num_hidden_layers} layers, block_size "
            f"{self.block_size}, target_layer_ids {list(self.target_layer_ids)}, mask_token_id {self.mask_token_id}"
        )

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor, by its published name."""
        hidden, width, dim = self.hidden_size, self.intermediate_size, self.head_dim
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


def read_drafter(config: dict[str, Any], model: Architecture, where: str) -> Drafter:
    """`where` is what stands before a key in a message. Published drafters have `block_size` at either level."""
    if not isinstance(own := config.get("dflash_config"), dict):
        raise UserError(f"{where}dflash_config is missing, so this is no DFlash drafter in the published format.")
    of_layers = {name: config[name] for name in _LAYER_KEYS if name in config}
    fields = {name: value for name, value in (config | own | of_layers).items() if value is not None}
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    require_values(fields | (rope if isinstance(rope, dict) else {}), _ONLY, where)
    try:
        drafter = Drafter.model_validate(fields | {"config": config})
    except ValidationError as error:
        raise config_fault(error, where) from None
    for name in ("hidden_size", "vocab_size"):
        if getattr(drafter, name) != getattr(model, name):
            raise UserError(
                f"{where}{name} is {getattr(drafter, name)}, and the model's is {getattr(model, name)}: the drafter "
                "was made for another model. Use one that was made for this, or train one with train.trainable: dflash."
            )
    if outside := [layer for layer in drafter.target_layer_ids if not 0 <= layer < model.num_layers]:
        raise UserError(
            f"{where}target_layer_ids holds {outside[0]}, and the model's layers are 0 to {model.num_layers - 1}. "
            f"{CONVENTION}."
        )
    if fields.get("num_target_layers", model.num_layers) != model.num_layers:
        raise UserError(
            f"{where}num_target_layers is {fields['num_target_layers']}, and the model has {model.num_layers} layers: "
            "the drafter was made for another model."
        )
    if drafter.mask_token_id >= model.vocab_size:
        raise UserError(f"{where}mask_token_id is {drafter.mask_token_id}; it must be below {model.vocab_size}.")
    if drafter.num_attention_heads % drafter.num_key_value_heads or drafter.head_dim % 2:
        raise UserError(
            f"{where}num_attention_heads ({drafter.num_attention_heads}) must be a multiple of num_key_value_heads "
            f"({drafter.num_key_value_heads}), and head_dim ({drafter.head_dim}) must be even."
        )
    return drafter


def drafter_folder(name: str, key: str, weights: bool = False) -> Path:
    """A folder, or a Hub id, whose weights are fetched only if asked for."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if not could_be_hub_id(name):
        raise UserError(f"{key}: {name} is no folder or Hub id of a DFlash drafter.")
    patterns = ("config.json", *(("*.safetensors", "model.safetensors.index.json") if weights else ()))
    return fetch(name, key, patterns, collective=weights)


def open_drafter(name: str, key: str, model: Architecture) -> Drafter:
    config = read_json_object(drafter_folder(name, key) / "config.json", key)
    return read_drafter(config, model, f"{key} ({name}): ")


def drafter_to_train(
    section: DflashSection, model: Architecture, model_config: dict[str, Any], output_dir: Path | None
) -> Drafter:
    if not section.path:
        return read_drafter(_new_config(section, model, text_config(model_config)), model, "dflash.")
    if given := sorted(name for name in _SHAPE_KEYS if getattr(section, name) is not None):
        raise UserError(f"dflash.{given[0]} comes from the config of dflash.path. Remove one of the two.")
    # A run that has a checkpoint resumes without its source.
    saved = newest_checkpoint(output_dir) if output_dir else None
    if saved and saved.manifest.dflash and saved.manifest.config["dflash"]["path"] == section.path:
        return read_drafter(saved.manifest.dflash, model, f"{saved.folder}: ")
    return open_drafter(section.path, "dflash.path", model)


def last_layer_warning(drafter: Drafter, model: Architecture) -> str | None:
    if model.num_layers - 1 not in drafter.target_layer_ids:
        return None
    return (
        f"warning: the drafter reads the last layer, {model.num_layers - 1}, before the final norm. The dflash package "
        "reads it after that norm, and so drafts otherwise."
    )


def _default_layers(count: int) -> list[int]:
    """Evenly spread, as the published drafters' are."""
    first, last = (1, count - 3) if count >= 8 else (0, max(0, count - 2))
    return sorted({round(first + index * (last - first) / 4) for index in range(5)})


def _new_config(section: DflashSection, model: Architecture, text: dict[str, Any]) -> dict[str, Any]:
    depth = section.num_hidden_layers or min(5, model.num_layers)
    head_dim = section.head_dim or min(128, model.head_dim)
    heads = section.num_attention_heads or max(1, model.hidden_size // head_dim)
    block_size = section.block_size or 16
    # Readers differ in where they look for block_size and rope_theta, so each stands in both places.
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": section.intermediate_size or 3 * model.hidden_size,
        "num_hidden_layers": depth,
        "layer_types": ["full_attention"] * depth,
        "num_attention_heads": heads,
        "num_key_value_heads": section.num_key_value_heads or max(few for few in range(1, 9) if heads % few == 0),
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
