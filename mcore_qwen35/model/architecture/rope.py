"""Where a config says how positions are rotated, and YaRN's stretch of them (Peng et al. 2023)."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

_KEYS = ("rope_parameters", "rope_scaling")
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


class Yarn(BaseModel):
    """Fields have transformers' names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    factor: float = Field(ge=1)
    original_max_position_embeddings: PositiveInt
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0, ge=0)
    mscale_all_dim: float = Field(0, ge=0)
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        """Returns the factor on the rotated channels of both queries and keys."""
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        growth = 0.1 * math.log(self.factor)
        return self.attention_factor or (1 + above * growth) / (1 + below * growth)

    def ramp(self, rotary_dim: int, theta: float) -> tuple[float, float]:
        """Returns the last frequency that stays as it is, and the first that is slowed by the whole factor."""
        first, last = (
            rotary_dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if self.truncate else (first, last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        return first, last + 0.001 * (first == last)


def rope_type(rope: Any) -> Any:
    return rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None


def rope_of(text: dict[str, Any]) -> Any:
    """Returns the entry that transformers reads."""
    return text.get("rope_scaling") or text.get("rope_parameters") or {}


def with_rope_scaling(config: dict[str, Any], override: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the config with its YaRN, or with `override`, in the one entry that has its other rotary settings.

    transformers lets a `rope_scaling` replace all of `rope_parameters`, theta included, and never reads one that stands
    outside `text_config`. Whoever adds YaRN in those places means neither.
    """
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    entries = (level.get(key) for level in (text, config) for key in reversed(_KEYS))
    scaling = override or next((rope for rope in entries if rope_type(rope) == "yarn"), None)
    if not scaling:
        return config
    ropes = [rope for key in _KEYS if isinstance(rope := text.get(key), dict)]
    kept = {name: value for rope in ropes for name, value in rope.items() if name in _UNSCALED}
    rope = kept | {name: value for name, value in scaling.items() if name != "type"} | {"rope_type": rope_type(scaling)}
    outer, own = ({name: value for name, value in level.items() if name not in _KEYS} for level in (config, text))
    own["rope_parameters" if text.get("rope_parameters") else "rope_scaling"] = rope
    return own if text is config else outer | {"text_config": own}


def checked_override(written: Any) -> dict[str, Any]:
    """Checks the keys of `model.rope_scaling`. Their values are checked with the rest of the model's config."""
    if not isinstance(written, dict) or not written.keys() & {"rope_type", "type"}:
        raise ValueError("write it as {rope_type: yarn, factor: 4, original_max_position_embeddings: 262144}")
    if unknown := [name for name in written if name not in ("rope_type", "type", *_UNSCALED, *Yarn.model_fields)]:
        raise ValueError(f"{unknown[0]} is none of YaRN's keys: {', '.join(Yarn.model_fields)}")
    return written


def read_yarn(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the fields for `Yarn`, given those of a text config and of its rotary entry together."""
    if fields["rope_type"] != "yarn":
        return None
    given = {name: fields[name] for name in Yarn.model_fields if fields.get(name) is not None}
    if "max_position_embeddings" in fields:
        given.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    return given
