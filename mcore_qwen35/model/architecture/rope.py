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
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(self.factor)
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    def ramp(self, rotary_dim: int, theta: float) -> tuple[float, float]:
        """Returns the last frequency that stays as it is, and the first that is slowed by the whole factor."""

        def frequency_with(turns: float) -> float:
            """Returns the index of the frequency that turns so many times over the original length."""
            return rotary_dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)

        first = frequency_with(self.beta_fast)
        last = frequency_with(self.beta_slow)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, rotary_dim - 1)
        if first == last:
            last += 0.001  # The ramp divides by their difference.
        return first, last


def rope_type(rope: Any) -> Any:
    """Returns a rotary entry's type, under either of its names, or None if it is no such entry."""
    if not isinstance(rope, dict):
        return None
    return rope.get("rope_type", rope.get("type", "default"))


def rope_of(text: dict[str, Any]) -> Any:
    """Returns the entry that transformers reads."""
    return text.get("rope_scaling") or text.get("rope_parameters") or {}


def with_rope_scaling(config: dict[str, Any], override: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the config with its YaRN, or with `override`, in the one entry that has its other rotary settings.

    transformers lets a `rope_scaling` replace all of `rope_parameters`, theta included, and never reads one that stands
    outside `text_config`. Whoever adds YaRN in those places means neither.
    """
    inner = config.get("text_config")
    text = inner if isinstance(inner, dict) else config
    scaling = override or _yarn_in(text) or _yarn_in(config)
    if not scaling:
        return config

    rope: dict[str, Any] = {}
    for key in _KEYS:
        entry = text.get(key)
        if isinstance(entry, dict):
            rope |= {name: value for name, value in entry.items() if name in _UNSCALED}
    rope |= {name: value for name, value in scaling.items() if name != "type"}
    rope["rope_type"] = rope_type(scaling)

    new_text = _without_rope(text)
    key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    new_text[key] = rope
    if text is config:
        return new_text
    return _without_rope(config) | {"text_config": new_text}


def _yarn_in(level: dict[str, Any]) -> dict[str, Any] | None:
    for key in ("rope_scaling", "rope_parameters"):
        if rope_type(level.get(key)) == "yarn":
            return level[key]
    return None


def _without_rope(level: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in level.items() if name not in _KEYS}


def checked_override(written: Any) -> dict[str, Any]:
    """Checks the keys of `model.rope_scaling`. Their values are checked with the rest of the model's config."""
    if not isinstance(written, dict) or not written.keys() & {"rope_type", "type"}:
        raise ValueError("write it as {rope_type: yarn, factor: 4, original_max_position_embeddings: 262144}")
    known = ("rope_type", "type", *_UNSCALED, *Yarn.model_fields)
    unknown = [name for name in written if name not in known]
    if unknown:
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
