"""Ownership: what each stage holds and needs, what crosses each boundary, and who holds copies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from mcore_qwen35.layout.layout import Layout

# Tensors that cross boundaries, each [seq, batch, hidden].
HIDDEN = "hidden"
MTP_HIDDEN = "mtp_hidden"  # of the first draft step
# The vision tower's rows that the MTP head reads: at most as many as a hidden state has, and none for text.
IMAGE_EMBEDDINGS = "image_embeddings"

# Parameters that several stages can hold, by their names in a stage.
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

LossStage = Literal["last", "mtp"]


def mtp_hiddens(steps: int) -> tuple[str, ...]:
    """Returns the name of each draft step's output."""
    return tuple(f"{MTP_HIDDEN}_{step + 1}" if step else MTP_HIDDEN for step in range(steps))


def layer_output(layer: int) -> str:
    """Returns the name of a zero-based decoder layer's output, before any norm."""
    return f"layer_{layer}"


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
    has_output_weight: bool  # false on a stage that projects with the embedding it already holds
    receives: tuple[str, ...]
    sends: tuple[str, ...]
    returns_gradient: bool  # whether an earlier stage learns from a loss on this one or a later one
    runs_backward: bool  # whether this stage or an earlier one does
    has_mtp_loss: bool = False
    standalone_drafter: str = ""  # the title of a drafter that it holds in the MTP head's place, with its loss
    has_vision: bool = False
    taps: tuple[int, ...] = ()  # its layers whose outputs the drafter reads

    @property
    def has_drafter(self) -> bool:
        return self.has_mtp or bool(self.standalone_drafter)

    @property
    def has_draft_loss(self) -> bool:
        return self.has_mtp_loss or bool(self.standalone_drafter)

    @property
    def has_dflash(self) -> bool:
        return self.standalone_drafter == "DFlash"

    @property
    def projects(self) -> bool:
        """Returns whether it runs the vocabulary projection."""
        return self.has_loss or self.has_draft_loss

    @property
    def has_embedding(self) -> bool:
        """A drafter embeds tokens, so its stage holds the table too."""
        return self.embeds_input or self.has_drafter

    @property
    def needs_tokens(self) -> bool:
        return self.has_embedding

    @property
    def needs_labels(self) -> bool:
        return self.projects

    def describe(self) -> str:
        """Returns what the stage holds, in words."""
        layers = f"layers {self.layers[0]}-{self.layers[-1]}" if len(self.layers) > 1 else f"layer {self.layers.start}"
        parts = {
            "vision tower": self.has_vision,
            "embedding": self.embeds_input,
            layers: bool(self.layers),
            "final norm": self.has_final_norm,
            "MTP": self.has_mtp,
            f"{self.standalone_drafter} drafter and its loss": bool(self.standalone_drafter),
            "embedding copy": self.has_embedding and not self.embeds_input,
            "output projection copy": self.has_output_weight and not self.has_loss,
            "MTP loss": self.has_mtp_loss and not self.has_loss,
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
    frozen_trunk: bool = False  # only the drafter trains
    mtp_loss_stage: LossStage = "last"
    mtp_steps: int = 1
    dflash_layers: tuple[int, ...] = ()  # short for a standalone drafter, DFlash, with these `target_layers`
    vision: bool = False
    standalone_drafter: str = ""  # the title of the drafter that `m` holds in the MTP head's place
    target_layers: tuple[int, ...] = ()  # the decoder layers whose outputs that drafter reads

    def __post_init__(self) -> None:
        if self.dflash_layers:
            vars(self).update(standalone_drafter="DFlash", target_layers=self.dflash_layers)

    @cached_property
    def has_drafter(self) -> bool:
        return self.layout.has_mtp

    @property
    def has_mtp(self) -> bool:
        return self.has_drafter and not self.standalone_drafter

    @cached_property
    def stages(self) -> tuple[StagePlan, ...]:
        layout, plans = self.layout, []
        first_layer = 0
        receives: tuple[str, ...] = ()
        drafts: tuple[str, ...] = ()
        earlier_trains = past_the_head = False
        own_loss = self.mtp_loss_stage == "mtp" or not self.has_mtp
        for index, letters in enumerate(layout.stages):
            layers = range(first_layer, first_layer + letters.count("t"))
            embeds, drafter, loss = ("E" in letters, "m" in letters, "L" in letters)
            draft_loss = drafter if own_loss else loss
            if drafter and not own_loss:
                drafts = mtp_hiddens(self.mtp_steps)
            relayed = drafts if drafter or past_the_head else self._for_the_drafter(layers.stop)
            sends = () if loss else (HIDDEN, *relayed)
            # Behind a frozen trunk, nothing learns from the LM loss.
            teaches = not (self.frozen_trunk and own_loss and past_the_head)
            plans.append(
                StagePlan(
                    index=index,
                    pp_rank=index % layout.pp_size,
                    vp_stage=index // layout.pp_size if layout.vp_size > 1 else None,
                    layers=layers,
                    embeds_input=embeds,
                    # A drafter reads the normed hidden state, so with one the norm comes as early as it can.
                    has_final_norm=layout.num_layers - 1 in layers if self.has_drafter else loss,
                    has_mtp=drafter and self.has_mtp,
                    has_loss=loss,
                    has_output_weight=(loss or draft_loss) and not (self.tied_embeddings and (embeds or drafter)),
                    receives=receives,
                    sends=sends,
                    returns_gradient=teaches and earlier_trains,
                    runs_backward=teaches and (earlier_trains or drafter or not self.frozen_trunk),
                    has_mtp_loss=draft_loss and self.has_mtp,
                    standalone_drafter=self.standalone_drafter if drafter else "",
                    has_vision=embeds and self.vision,
                    taps=tuple(layer for layer in layers if layer in self.target_layers),
                )
            )
            first_layer, receives, earlier_trains = layers.stop, sends, plans[-1].runs_backward
            past_the_head |= drafter
        return tuple(plans)

    def _for_the_drafter(self, layers_run: int) -> tuple[str, ...]:
        """Returns what the model has made so far that `m` reads, besides the hidden state."""
        outputs = tuple(layer_output(layer) for layer in range(layers_run) if layer in self.target_layers)
        return outputs + (IMAGE_EMBEDDINGS,) * (self.vision and self.has_mtp)

    def stages_of(self, pp_rank: int) -> tuple[StagePlan, ...]:
        """Returns a pipeline rank's chunks, in Megatron's order."""
        return self.stages[pp_rank :: self.layout.pp_size]

    @cached_property
    def replicas(self) -> dict[str, tuple[Copy, ...]]:
        """Returns each tensor that is held more than once, by its checkpoint key. The first copy is the original."""
        embeddings = [Copy(stage, EMBEDDING) for stage in self.stages if stage.has_embedding]
        outputs = [Copy(stage, OUTPUT) for stage in reversed(self.stages) if stage.has_output_weight]
        held = {EMBEDDING: embeddings + outputs} if self.tied_embeddings else {EMBEDDING: embeddings, OUTPUT: outputs}
        return {key: tuple(copies) for key, copies in held.items() if len(copies) > 1}

    def ranks_holding(self, key: str) -> list[int]:
        """Returns the pipeline ranks with a copy of a replicated tensor."""
        return sorted({copy.stage.pp_rank for copy in self.replicas[key]})

    @property
    def has_head_behind_embedding(self) -> bool:
        """Returns whether `m` is in a later chunk of the first rank.

        Megatron's own sum misses its copy of the embedding.
        """
        return any(stage.has_mtp and stage.pp_rank == 0 and not stage.embeds_input for stage in self.stages)

    def copies_on(self, stage: StagePlan) -> dict[str, tuple[str, int]]:
        """Returns the key and copy number (0 first) of each parameter of `stage` that holds a replicated tensor."""
        return {
            copy.parameter: (key, number)
            for key, copies in self.replicas.items()
            for number, copy in enumerate(copies)
            if copy.stage == stage
        }
