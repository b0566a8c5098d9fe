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
from mcore_qwen35.model.architecture.values import Section, key

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from mcore_qwen35.model.cached.rounds import Round, Verdict
    from mcore_qwen35.model.microbatch import DraftStep, HostBatch, MicroBatch

Loss = Literal["cross_entropy", "kl", "tv"]
LOSS_HELP = (
    "`cross_entropy` toward the labels, or `kl` or `tv` toward the model's own distribution. "
    "See [the head's losses](head.md#losses)."
)
# It turns the [draws, n, hidden] states of each draw's next n drafts into their [draws, n] tokens.
Pick = Callable[["Tensor"], "Tensor"]


class Proposer(Protocol):
    """A drafter as decoding runs it, with its caches."""

    def propose(self, work: Round, states: dict[str, Tensor], verdicts: list[Verdict], pick: Pick) -> list[list[int]]:
        """Returns `work.drafts` tokens for each draw. `states` are what reached its stage, for all of the round."""


class DraftLayer(NamedTuple):
    """A draft step that is one call of a layer of the model's own kind."""

    layer: Any
    # It makes the layer's input from the output of the trunk or of the step before, and the stage's named tensors.
    join: Callable[[Tensor, Mapping[str, Tensor]], Tensor]
    angles: Tensor
    norm: nn.Module  # of the layer's output
    precision: Callable[[], AbstractContextManager[Any]]  # in which the join and the layer run


class Drafter(ABC):
    """In these methods `chunk` is the `ModelChunk` that holds `m`. It has the embedding, and the drafter's module."""

    name: ClassVar[str]  # of its section in a config, its module in a chunk, and its metrics
    step_name: ClassVar[str] = "step"
    num_steps: int  # the tokens that it predicts in a row, each with a loss of its own
    loss: Loss = "cross_entropy"
    loss_scaling_factor = 1.0
    detach = False  # its losses then never reach the trunk, the embedding or the output projection

    @abstractmethod
    def build(self, chunk: Any) -> nn.Module:
        """Returns its module, whose parameters need not be initialised."""

    @abstractmethod
    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Any]:
        """Returns each step's targets, and whatever else `draft` needs of the micro-batch."""

    @abstractmethod
    def draft(self, chunk: Any, states: Mapping[str, Tensor], inputs: MicroBatch) -> Sequence[Tensor]:
        """Returns the states that the model's output projection turns into drafts: each step's, or one for all."""

    @abstractmethod
    def proposer(self, chunk: Any, slots: int, device: torch.device) -> Proposer:
        """Returns the drafter for decoding, with caches for `slots` requests."""

    def layers(self, chunk: Any, inputs: MicroBatch) -> Sequence[DraftLayer]:
        """Returns what `draft` does as calls of layers, if it is that. A schedule can then overlap their exchanges."""
        return ()

    def shares(self, targets: Sequence[int]) -> list[float]:
        """Returns the share of each step's mean loss in the drafter's. `targets` are the steps' token counts."""
        return [1 / len(targets)] * len(targets)


class DrafterSettings(Section):
    """A standalone drafter's section of a config."""

    path: str | None = key(None, "A folder or Hub id to start from. Default: random weights.")

    def shape_keys(self) -> set[str]:
        """Returns the keys that describe a new drafter, and so may not stand beside `path`."""
        return set()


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
    target_layers: tuple[int, ...] = ()  # the decoder layers whose outputs it reads, beside the final hidden state
    shapes: Mapping[str, tuple[int, ...]]  # of each parameter, by its name in the module and in the file

    def __init__(self, config: dict[str, Any], settings: Any, model: Architecture, where: str) -> None:
        """A subclass checks `config` against the model here. `where` is what stands before a key in a message."""
        self.config, self.settings = config, settings

    def __str__(self) -> str:
        return f"{self.size:,} parameters"

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @abstractmethod
    def work(self, sequences: float, tokens: float, supervised: float) -> DraftWork:
        """Returns its work for a micro-batch of so many sequences, tokens and supervised tokens."""

    def describe_limit(self) -> str:
        return f"this drafter drafts up to {self.num_steps}"

    def warnings(self, model: Architecture) -> list[str]:
        return []
