"""Which parts of the model train, and how."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from mcore_qwen35.model.architecture.values import Positive, Real, Section, key, listed

Mode = Literal["full", "lora", "frozen"]
Target = Literal["attention", "gdn", "mlp", "experts"]

# Of parameters' names and checkpoint keys.
VISION_PREFIX = "vision."
TRUNK_PREFIXES = ("embedding.", "decoder.", "output_layer.")
A = ".lora_A"
B = ".lora_B"


class Trainable(Section):
    """How each part of the model trains."""

    language_model: Mode = "full"
    mtp: Mode = "full"
    router: Literal["full", "frozen"] | None = None  # None: a router trains where its part is `full`
    vision: Literal["full", "frozen"] = "frozen"
    drafter: str | None = None  # the name of a standalone drafter, which trains in the MTP head's place

    @model_validator(mode="before")
    @classmethod
    def _from_stored(cls, value: Any) -> Any:
        """Configs and checkpoints name a standalone drafter as one more part, as in `{dflash: full}`."""
        if not isinstance(value, dict):
            return value
        fields = {part: mode for part, mode in value.items() if part in cls.model_fields}
        others = [part for part in value if part not in cls.model_fields]
        if others:
            fields["drafter"] = others[0]
        return fields

    @model_serializer
    def _as_stored(self) -> dict[str, Any]:
        parts = {part: mode for part, mode in vars(self).items() if part != "drafter"}
        if self.drafter:
            parts[self.drafter] = "full"
        return parts

    def __str__(self) -> str:
        entries = [f"{part}: {mode}" for part, mode in self._as_stored().items() if mode]
        return "{" + ", ".join(entries) + "}"

    def mode_of(self, name: str) -> Mode:
        """Returns how the parameter with this name or checkpoint key trains."""
        if name.endswith(".router.weight") and self.router:
            return self.router
        modes: dict[str | None, Mode] = {
            "vision": self.vision,
            "mtp": self.mtp,
            "value_head": "full",
            self.drafter: "full",
        }
        top_module = name.partition(".")[0]
        return modes.get(top_module, self.language_model)

    @property
    def has_adapters(self) -> bool:
        return "lora" in (self.language_model, self.mtp)

    @property
    def changes_trunk_weights(self) -> bool:
        """Returns whether the trunk's or the vision tower's own weights train, as opposed to adapters."""
        return "full" in (self.language_model, self.router, self.vision)


Targets = Annotated[
    list[Target], BeforeValidator(listed), AfterValidator(lambda kinds: sorted(set(kinds))), Field(min_length=1)
]


class LoraSection(Section):
    rank: Annotated[Positive, Field(le=4096)] = key(16, "Of each adapter, where `train.trainable` asks for `lora`.")
    alpha: Annotated[Real, Field(gt=0)] = key(32.0, "An adapter's output is scaled by `alpha / rank`.")
    dropout: Annotated[Real, Field(lt=1)] = key(0.0, "The share of an adapter's input that training drops.")
    targets: Targets = key(
        ["attention", "experts", "gdn", "mlp"],
        "Which projections get adapters. `mlp` covers shared experts and MTP's `fc`.",
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
