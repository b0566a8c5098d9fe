"""What every drafter gives the pipeline, the planner and the decoding engine.

Configs and plans use drafters too, and must answer without torch. So a drafter imports its torch modules only in the
methods that need them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from mcore_qwen35.model.architecture.language_model import Architecture

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from mcore_qwen35.model.cached.rounds import Round, Verdict
    from mcore_qwen35.model.drafters.dflash2.selector import Selector
    from mcore_qwen35.model.microbatch import DraftStep, HostBatch, MicroBatch
    from mcore_qwen35.pipeline.chunk import ModelChunk

Loss = Literal["cross_entropy", "kl", "tv"]
LOSS_HELP = (
    "`cross_entropy` toward the labels, or `kl` or `tv` toward the model's own distribution. "
    "See [the head's losses](head.md#losses)."
)


class Pick(Protocol):
    """Chooses a round's drafts in their order, and keeps what the verdict needs. A proposer uses one of its methods."""

    def __call__(self, hidden: Tensor) -> Tensor:
        """Turns the [draws, n, hidden] states of each draw's next n drafts into their [draws, n] tokens."""

    def among(self, candidates: Tensor, scores: Tensor) -> Tensor:
        """Returns each draw's next draft, which is one of its [draws, k] candidates. Their scores stand as logits."""


class Proposer(Protocol):
    """A drafter as decoding runs it, with its caches."""

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        """Returns `work.drafts` tokens for each draw. `states` are what reached its stage, for all of the round."""


class DraftLayer(NamedTuple):
    """A draft step that is one call of a layer of the model's own kind."""

    layer: Any  # Megatron's `TransformerLayer`
    # It makes the layer's input from the output of the trunk or of the step before, and the stage's named tensors.
    join: Callable[[Tensor, Mapping[str, Tensor]], Tensor]
    angles: Tensor
    norm: nn.Module  # of the layer's output
    precision: Callable[[], AbstractContextManager[Any]]  # in which the join and the layer run


class Drafter(ABC):
    """What the layout's `m` holds: something that predicts several tokens ahead from the model's hidden states.

    Every stage has this object, which holds no tensor. In its methods `chunk` is the one stage that holds `m`, and so
    has the drafter's module and the embedding.
    """

    name: ClassVar[str]  # of its section in a config, its module in a chunk, and its metrics
    step_name: ClassVar[str] = "step"
    num_steps: int  # the tokens that it predicts in a row, each with a loss of its own
    loss: Loss = "cross_entropy"
    loss_scaling_factor = 1.0
    detach = False  # its losses then never reach the trunk, the embedding or the output projection
    has_selector: ClassVar[bool] = False  # whether `selector` returns one

    @abstractmethod
    def build(self, chunk: ModelChunk) -> nn.Module:
        """Returns its module, whose parameters need not be initialised."""

    @abstractmethod
    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Any]:
        """Returns each step's targets, and whatever else `draft` needs of the micro-batch."""

    @abstractmethod
    def draft(self, chunk: ModelChunk, states: Mapping[str, Tensor], inputs: MicroBatch) -> Sequence[Tensor]:
        """Returns the states that the model's output projection turns into drafts: each step's, or one for all."""

    @abstractmethod
    def proposer(self, chunk: ModelChunk, slots: int, device: torch.device) -> Proposer:
        """Returns the drafter for decoding, with caches for `slots` requests."""

    def layers(self, chunk: ModelChunk, inputs: MicroBatch) -> Sequence[DraftLayer]:
        """Returns `draft` as a layer call a step, if it can be cut so. A schedule can then overlap their all-to-all."""
        return ()

    def selector(self, chunk: ModelChunk) -> Selector | None:
        """Returns what chooses each draft among its likeliest tokens, if the logits alone don't."""
        return None

    def shares(self, targets: Sequence[int]) -> list[float]:
        """Returns the share of each step's mean loss in the drafter's. `targets` are the steps' token counts."""
        return [1 / len(targets)] * len(targets)


class DraftWork(NamedTuple):
    """What a standalone drafter does for one micro-batch, before that is split over TP."""

    flops: float  # of its forward pass, without the output projection
    projected_rows: float
    kept_elements: float  # that it holds for its backward pass


class StandaloneDrafter(Drafter):
    """A drafter with a config.json and a weights file of its own, which trains on a frozen model.

    Each TP rank holds its module whole. Its loss runs on its own stage.
    """

    title: ClassVar[str]  # its name in messages
    path_key: str  # the setting that named its folder, for messages
    target_layers: tuple[int, ...] = ()  # the decoder layers whose outputs it reads, beside the final hidden state
    shapes: Mapping[str, tuple[int, ...]]  # of each parameter, by its name in the module and in the file
    config: dict[str, Any]  # its config.json
    settings: Any  # its section of the run's config. `settings.path` names the weights that it starts from, or is None.

    @property
    def size(self) -> int:
        """Returns the number of its parameters."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @abstractmethod
    def work(self, sequences: float, tokens: float, supervised: float) -> DraftWork:
        """Returns its work for a micro-batch of so many sequences, tokens and supervised tokens."""

    @abstractmethod
    def describe_limit(self) -> str:
        """Returns a clause that says how many tokens it can draft, for a message that refuses more."""

    def warnings(self, model: Architecture) -> list[str]:
        """Returns what a user should know before running it on this model."""
        return []
