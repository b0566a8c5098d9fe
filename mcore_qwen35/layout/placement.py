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

VALUE_HEAD = "value_head.weight"  # A critic has it in place of the output projection.

LossStage = Literal["last", "mtp"]


def mtp_hiddens(steps: int) -> tuple[str, ...]:
    """Returns the name of each draft step's output."""
    return tuple(MTP_HIDDEN if step == 1 else f"{MTP_HIDDEN}_{step}" for step in range(1, steps + 1))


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
    receives: tuple[str, ...]  # the names of the tensors that come from the previous stage
    sends: tuple[str, ...]
    returns_gradient: bool  # whether a loss on this stage or a later one trains an earlier stage
    runs_backward: bool  # whether such a loss trains this stage or an earlier one
    has_mtp_loss: bool = False
    standalone_drafter: str = ""  # the title of a drafter that it holds in the MTP head's place, with its loss
    has_vision: bool = False
    taps: tuple[int, ...] = ()  # its layers whose outputs the drafter reads
    has_value_head: bool = False

    @property
    def reads_stored_states(self) -> bool:
        """Returns whether it is the first stage of a layout with no trunk, and so gets its input from the disk."""
        return self.index == 0 and not self.embeds_input

    @property
    def has_drafter(self) -> bool:
        """Returns whether it holds `m`: the MTP head, or a standalone drafter."""
        return self.has_mtp or bool(self.standalone_drafter)

    @property
    def has_draft_loss(self) -> bool:
        """Returns whether it computes the loss of the MTP head or of a standalone drafter."""
        return self.has_mtp_loss or bool(self.standalone_drafter)

    @property
    def projects(self) -> bool:
        """Returns whether it runs the vocabulary projection."""
        return (self.has_loss or self.has_draft_loss) and not self.has_value_head

    @property
    def has_embedding(self) -> bool:
        """Returns whether it holds the embedding. A drafter embeds tokens, so its stage holds a copy."""
        return self.embeds_input or self.has_drafter

    def describe(self) -> str:
        """Returns what the stage holds, in words."""
        layers = f"layers {self.layers[0]}-{self.layers[-1]}" if len(self.layers) > 1 else f"layer {self.layers.start}"
        parts = {
            "vision tower": self.has_vision,
            "embedding": self.embeds_input or self.reads_stored_states,
            layers: bool(self.layers),
            "final norm": self.has_final_norm,
            "MTP": self.has_mtp,
            f"{self.standalone_drafter} drafter and its loss": bool(self.standalone_drafter),
            "embedding copy": self.has_embedding and self.index > 0,
            "output projection copy": self.has_output_weight and not self.has_loss,
            "MTP loss": self.has_mtp_loss and not self.has_loss,
            "output projection and loss": self.has_loss and not self.has_value_head,
            "value head": self.has_value_head,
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
    vision: bool = False
    standalone_drafter: str = ""  # the title of the drafter that `m` holds in the MTP head's place
    target_layers: tuple[int, ...] = ()  # the decoder layers whose outputs that drafter reads
    value_head: bool = False  # `L` holds a value head in place of the output projection

    @cached_property
    def has_drafter(self) -> bool:
        """Returns whether the layout has an `m`."""
        return self.layout.has_mtp

    @property
    def has_mtp(self) -> bool:
        """Returns whether the layout has an `m`, and that is the MTP head."""
        return self.has_drafter and not self.standalone_drafter

    @cached_property
    def stages(self) -> tuple[StagePlan, ...]:
        """Returns every stage, in the order that a token passes them."""
        plans: list[StagePlan] = []
        for index in range(len(self.layout.stages)):
            previous = plans[-1] if plans else None
            plans.append(self._plan_stage(index, previous))
        return tuple(plans)

    @cached_property
    def _drafter_index(self) -> int | None:
        """Returns the index of the stage with `m`."""
        for index, letters in enumerate(self.layout.stages):
            if "m" in letters:
                return index
        return None

    @property
    def _drafter_computes_its_loss(self) -> bool:
        """Returns whether the draft loss runs on the stage with `m`. Otherwise it runs on the stage with `L`."""
        return self.mtp_loss_stage == "mtp" or not self.has_mtp

    def _plan_stage(self, index: int, previous: StagePlan | None) -> StagePlan:
        layout = self.layout
        letters = layout.stages[index]
        embeds_input = "E" in letters
        has_drafter = "m" in letters
        has_loss = "L" in letters
        is_after_drafter = self._drafter_index is not None and index > self._drafter_index

        first_layer = previous.layers.stop if previous else 0
        layers = range(first_layer, first_layer + letters.count("t"))
        # A drafter reads the normed hidden state, so with one the norm comes as early as it can.
        has_last_layer = layout.num_layers - 1 in layers
        has_final_norm = has_last_layer if self.has_drafter else has_loss

        has_draft_loss = has_drafter if self._drafter_computes_its_loss else has_loss
        projects = (has_loss or has_draft_loss) and not self.value_head
        projects_with_embedding = self.tied_embeddings and (embeds_input or has_drafter)

        sends: tuple[str, ...]
        if has_loss:
            sends = ()
        elif has_drafter or is_after_drafter:
            sends = (HIDDEN, *self._drafter_outputs())
        else:
            sends = (HIDDEN, *self._drafter_inputs(layers.stop))

        # With a frozen trunk the LM loss trains nothing, so no gradient comes from after the draft loss.
        is_after_draft_loss = self._drafter_computes_its_loss and is_after_drafter
        gets_gradient = not (self.frozen_trunk and is_after_draft_loss)
        earlier_stage_trains = previous is not None and previous.runs_backward
        this_stage_trains = has_drafter or not self.frozen_trunk

        return StagePlan(
            index=index,
            pp_rank=index % layout.pp_size,
            vp_stage=index // layout.pp_size if layout.vp_size > 1 else None,
            layers=layers,
            embeds_input=embeds_input,
            has_final_norm=has_final_norm,
            has_mtp=has_drafter and self.has_mtp,
            has_loss=has_loss,
            has_output_weight=projects and not projects_with_embedding,
            receives=previous.sends if previous else (),
            sends=sends,
            returns_gradient=gets_gradient and earlier_stage_trains,
            runs_backward=gets_gradient and (earlier_stage_trains or this_stage_trains),
            has_mtp_loss=has_draft_loss and self.has_mtp,
            standalone_drafter=self.standalone_drafter if has_drafter else "",
            has_vision=embeds_input and self.vision,
            taps=tuple(layer for layer in layers if layer in self.target_layers),
            has_value_head=has_loss and self.value_head,
        )

    def _drafter_inputs(self, layers_run: int) -> tuple[str, ...]:
        """Returns what `m` reads besides the hidden state, of all that the first `layers_run` layers have made."""
        names = [layer_output(layer) for layer in range(layers_run) if layer in self.target_layers]
        if self.vision and self.has_mtp:
            names.append(IMAGE_EMBEDDINGS)
        return tuple(names)

    def _drafter_outputs(self) -> tuple[str, ...]:
        """Returns what `m` sends on to the loss stage."""
        if self._drafter_computes_its_loss:
            return ()
        return mtp_hiddens(self.mtp_steps)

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

        Megatron's all-reduce of the embedding's gradient misses the copy in such a chunk.
        """
        return any(stage.has_mtp and stage.pp_rank == 0 and stage.index > 0 for stage in self.stages)

    @property
    def has_mtp_loss_before_last_stage(self) -> bool:
        """Returns whether the MTP head's loss runs on another stage than the LM loss."""
        return any(stage.has_mtp_loss and not stage.has_loss for stage in self.stages)

    def copies_on(self, stage: StagePlan) -> dict[str, tuple[str, int]]:
        """Returns the key and copy number (0 first) of each parameter of `stage` that holds a replicated tensor."""
        found = {}
        for key, copies in self.replicas.items():
            for number, copy in enumerate(copies):
                if copy.stage == stage:
                    found[copy.parameter] = (key, number)
        return found
