"""Which parts of the model train, and how."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from mcore_qwen35.config.values import Positive, Real, Section, key, listed

Mode = Literal["full", "lora", "frozen"]
Target = Literal["attention", "gdn", "mlp", "experts"]

# Of parameters' names and checkpoint keys.
VISION_PREFIX = "vision."
DFLASH_PREFIX = "dflash."

_SHORT_FOR = {
    "all": {},
    "mtp": {"language_model": "frozen"},
    "lora": {"language_model": "lora"},
    "dflash": {"dflash": "full"},
}


class Trainable(Section):
    language_model: Mode = "full"
    mtp: Mode = "full"
    router: Literal["full", "frozen"] | None = None  # None: a router trains where its part is `full`
    vision: Literal["full", "frozen"] = "frozen"
    dflash: Literal["full"] | None = None  # with it, `m` holds a DFlash drafter in place of the MTP head

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            if value.lower() not in _SHORT_FOR:
                raise ValueError("the supported values are 'all', 'mtp', 'lora', 'dflash', or a mapping of parts")
            value = _SHORT_FOR[value.lower()]
        if isinstance(value, dict) and value.get("dflash"):
            if any(mode not in ("frozen", None) for part, mode in value.items() if part != "dflash"):
                raise ValueError("a DFlash drafter trains on a frozen model, so no other part can train with it")
            return {"language_model": "frozen", "mtp": "frozen", **value}
        if isinstance(value, dict) and value.get("language_model") == "lora":
            return {"mtp": "lora", **value}
        return value

    @model_serializer(mode="wrap")
    def _as_every_checkpoint_has_it(self, usual: Any) -> dict[str, Any]:
        """A run resumes only if this is what its checkpoint holds, and one with no drafter holds no `dflash`."""
        return {part: mode for part, mode in usual(self).items() if mode or part != "dflash"}

    def __str__(self) -> str:
        return "{" + ", ".join(f"{part}: {mode}" for part, mode in vars(self).items() if mode) + "}"

    def mode_of(self, name: str) -> Mode:
        """For a parameter's name or checkpoint key."""
        if name.endswith(".router.weight") and self.router:
            return self.router
        if name.startswith((VISION_PREFIX, DFLASH_PREFIX)):
            return self.vision if name.startswith(VISION_PREFIX) else "full"
        return self.mtp if name.startswith("mtp.") else self.language_model

    @property
    def has_adapters(self) -> bool:
        return "lora" in (self.language_model, self.mtp)

    @property
    def changes_trunk_weights(self) -> bool:
        """The trunk's own or the vision tower's, as opposed to adapters'."""
        return "full" in (self.language_model, self.router, self.vision)


Targets = Annotated[
    list[Target], BeforeValidator(listed), AfterValidator(lambda kinds: sorted(set(kinds))), Field(min_length=1)
]


class LoraSection(Section):
    rank: Annotated[Positive, Field(le=4096)] = key(16, "Of each adapter, where `train.trainable` asks for `lora`.")
    alpha: Annotated[Real, Field(gt=0)] = key(32.0, "An adapter's output is scaled by `alpha / rank`.")
    targets: Targets = key(
        ["attention", "experts", "gdn", "mlp"],
        "Which projections get adapters. `mlp` covers shared experts and MTP's `fc`.",
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
