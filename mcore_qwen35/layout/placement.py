"""Ownership: what each stage holds and needs, what crosses each boundary, and who holds copies."""

from dataclasses import dataclass
from functools import cached_property

from mcore_qwen35.layout.layout import Layout

# Tensors that cross boundaries, each [seq, batch, hidden].
HIDDEN = "hidden"
MTP_HIDDEN = "mtp_hidden"

# Parameters that several stages can hold, by their names in a stage.
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


@dataclass(frozen=True)
class StagePlan:
    """Everything that follows from a stage's place in the layout."""

    index: int
    pp_rank: int
    vp_stage: int | None  # None unless the pipeline is interleaved, as Megatron has it
    layers: range  # global, zero-based decoder layers
    embeds_input: bool
    has_final_norm: bool
    has_mtp: bool
    has_loss: bool
    has_output_weight: bool  # false on a loss stage that projects with the embedding it already holds
    receives: tuple[str, ...]
    sends: tuple[str, ...]
    returns_gradient: bool  # whether any earlier stage trains
    runs_backward: bool  # whether this stage or an earlier one does

    @property
    def has_embedding(self) -> bool:
        """The MTP head embeds the next token, so its stage holds the table too."""
        return self.embeds_input or self.has_mtp

    @property
    def needs_tokens(self) -> bool:
        return self.has_embedding

    @property
    def needs_labels(self) -> bool:
        return self.has_loss

    def describe(self) -> str:
        """What the stage holds, in words."""
        layers = f"layers {self.layers[0]}-{self.layers[-1]}" if len(self.layers) > 1 else f"layer {self.layers.start}"
        parts = {
            "embedding": self.embeds_input,
            layers: bool(self.layers),
            "final norm": self.has_final_norm,
            "MTP": self.has_mtp,
            "embedding copy": self.has_embedding and not self.embeds_input,
            "output projection and loss": self.has_loss,
        }
        return ", ".join(name for name, held in parts.items() if held) or "nothing"


@dataclass(frozen=True)
class Copy:
    """One stage's parameter that holds a replicated tensor."""

    stage: StagePlan
    parameter: str


@dataclass(frozen=True)
class Placement:
    """A layout, with what else decides ownership."""

    layout: Layout
    tied_embeddings: bool = False
    frozen_trunk: bool = False  # only the MTP head trains

    @property
    def has_mtp(self) -> bool:
        return any("m" in letters for letters in self.layout.stages)

    @cached_property
    def stages(self) -> tuple[StagePlan, ...]:
        layout, plans = self.layout, []
        first_layer = 0
        receives: tuple[str, ...] = ()
        earlier_trains = False
        for index, letters in enumerate(layout.stages):
            layers = range(first_layer, first_layer + letters.count("t"))
            embeds, mtp, loss = ("E" in letters, "m" in letters, "L" in letters)
            sends = () if loss else (HIDDEN, MTP_HIDDEN) if mtp else receives or (HIDDEN,)
            plans.append(
                StagePlan(
                    index=index,
                    pp_rank=index % layout.pp_size,
                    vp_stage=index // layout.pp_size if layout.vp_size > 1 else None,
                    layers=layers,
                    embeds_input=embeds,
                    # The MTP head reads the normed hidden state, so with it the norm comes as early as it can.
                    has_final_norm=layout.num_layers - 1 in layers if self.has_mtp else loss,
                    has_mtp=mtp,
                    has_loss=loss,
                    has_output_weight=loss and not (self.tied_embeddings and (embeds or mtp)),
                    receives=receives,
                    sends=sends,
                    returns_gradient=earlier_trains,
                    runs_backward=earlier_trains or mtp or not self.frozen_trunk,
                )
            )
            first_layer, receives, earlier_trains = layers.stop, sends, plans[-1].runs_backward
        return tuple(plans)

    def stages_of(self, pp_rank: int) -> tuple[StagePlan, ...]:
        """A pipeline rank's chunks, in Megatron's order."""
        return self.stages[pp_rank :: self.layout.pp_size]

    @cached_property
    def replicas(self) -> dict[str, tuple[Copy, ...]]:
        """Each tensor that is held more than once, by its checkpoint key. The first copy is the original."""
        copies = [Copy(stage, EMBEDDING) for stage in self.stages if stage.has_embedding]
        if self.tied_embeddings:
            copies += [Copy(stage, OUTPUT) for stage in self.stages if stage.has_output_weight]
        return {EMBEDDING: tuple(copies)} if len(copies) > 1 else {}

    def ranks_holding(self, key: str) -> list[int]:
        """The pipeline ranks with a copy of a replicated tensor."""
        return sorted({copy.stage.pp_rank for copy in self.replicas[key]})

    def copies_on(self, stage: StagePlan) -> dict[str, tuple[str, int]]:
        """For each parameter of `stage` that holds a replicated tensor: its key, and which copy it is (0 first)."""
        return {
            copy.parameter: (key, number)
            for key, copies in self.replicas.items()
            for number, copy in enumerate(copies)
            if copy.stage == stage
        }
