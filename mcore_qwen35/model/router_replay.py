"""Records the experts that the decoder's routers choose for a micro-batch, or makes them choose given ones.

Megatron's `RouterReplay` keeps one list of all routers in the process, and matches recomputed passes to records by
their order. Here a micro-batch carries its own choices, and they are on the routers only while its layers run. The MTP
head's router is never touched: no rollout and no pass under `no_grad` has choices for it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

OWN_CHOICE = -1  # in place of all of a token's experts: its router chooses


@dataclass
class LayerChoices:
    """One layer's experts for this rank's tokens, as [seq * batch, top-k]. It fills a router's `router_replay` slot."""

    given: Tensor | None
    chosen: Tensor | None = None

    def get_replay_topk(
        self, scores: Tensor, topk: int, num_groups: Any, group_topk: Any, compute_topk: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts' scores, and the experts. Only the choice is replayed: the router still learns."""
        _, experts = compute_topk(scores.detach(), topk, num_groups=num_groups, group_topk=group_topk)
        if self.given is not None:
            experts = torch.where(self.given == OWN_CHOICE, experts, self.given)
        self.chosen = experts
        return scores.gather(1, experts), experts


def _install(layers: Sequence[Any], choices: Sequence[LayerChoices | None]) -> None:
    for layer, of_layer in zip(layers, choices, strict=True):
        layer.mlp.router.router_replay = of_layer


@contextlib.contextmanager
def choosing(layers: Sequence[nn.Module], choices: Sequence[LayerChoices] | None) -> Iterator[None]:
    """In the block, each layer's router goes by its entry of `choices`, if there are any."""
    if choices is None:
        yield
        return
    _install(layers, choices)
    try:
        yield
    finally:
        _install(layers, [None] * len(layers))


def choose_again_in_backward(
    layers: Sequence[nn.Module], choices: Sequence[LayerChoices], layers_input: Tensor, layers_output: Tensor
) -> None:
    """Puts the choices back on the routers while the backward pass is between two tensors, for recomputed layers."""
    layers_output.register_hook(lambda _: _install(layers, choices))
    layers_input.register_hook(lambda _: _install(layers, [None] * len(layers)))
