"""The output projection, with the LM and MTP losses in one pass over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from mcore_qwen35.kernels.cross_entropy import (
    linear_argmax,
    linear_cross_entropy,
    linear_distances,
    linear_total_variation,
    token_losses,
    without_padding,
)
from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.kernels.log_probs import log_probs_and_entropy
from mcore_qwen35.kernels.sampling import acceptance_rates
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.backends import new_parameter


class LossTerm(NamedTuple):
    """One loss: the LM loss, or a draft step's."""

    hidden: Tensor  # [n, hidden]
    targets: Tensor  # [n] labels, or a teacher's [n, hidden] states
    scale: float  # of each token's loss in the objective
    weights: Tensor | None = None  # [n]: a further factor of each token's own


class OutputLayer(nn.Module):
    """The projection onto the vocabulary, which TP splits. With tied embeddings it has no weight of its own."""

    def __init__(
        self, config: TransformerConfig, model: Architecture, tp_group: dist.ProcessGroup, has_weight: bool
    ) -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.tp_group = tp_group
        self.vocab_size = model.vocab_size
        rows = model.padded_vocab_size(tp_group.size()) // tp_group.size()
        rows_past_vocabulary = (tp_group.rank() + 1) * rows - model.vocab_size
        self.padding = min(rows, max(0, rows_past_vocabulary))  # of this rank's rows
        self.weight = new_parameter(rows, config.hidden_size, dtype=config.params_dtype) if has_weight else None

    def forward(self, tied: Tensor | None) -> Tensor:
        """Returns the matrix to project with. Calling the module is what makes DDP wait for its overlapped gather."""
        return cast(Tensor, tied) if self.weight is None else self.weight

    def fused_loss(
        self,
        terms: Sequence[LossTerm],
        weight: Tensor,
        backward_scale: float | Tensor | None,
        chains: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the objective, and each term's unscaled sum of losses.

        Args:
            terms: The losses. All have labels, or all have a teacher's states.
            weight: The matrix that `forward` returned.
            backward_scale: The gradient that the objective is certain to get, if that is known. The weight's gradient
                then goes straight into `main_grad`.
            chains: A `chain_table` of the terms. With it, the losses are those of total variation.
        """
        hidden = torch.cat([term.hidden for term in terms])
        targets = torch.cat([term.targets for term in terms])
        scales = torch.cat([hidden.new_full((len(term.hidden),), term.scale, dtype=torch.float32) for term in terms])
        token_weights = None
        if terms[0].weights is not None:
            token_weights = torch.cat([cast(Tensor, term.weights) for term in terms])
            scales = scales * token_weights

        if chains is None:
            objective, losses = linear_cross_entropy(
                hidden, weight, targets, scales, self.tp_group, backward_scale, self.padding
            )
            if token_weights is not None:
                losses = losses * token_weights
            by_term = losses.split([len(term.hidden) for term in terms])
            return objective, torch.stack([part.sum() for part in by_term])

        # The kernel takes the rows chain by chain. A gap in a chain reads row 0, and is masked.
        order = chains.flatten().clamp(min=0)
        hidden = hidden.index_select(0, order)
        targets = targets.index_select(0, order)
        scales = scales.index_select(0, order)
        objective, losses = linear_total_variation(
            hidden, weight, targets, scales, chains >= 0, self.tp_group, backward_scale, self.padding
        )
        if token_weights is not None:
            losses = losses * token_weights[order]
        return objective, losses.view_as(chains).sum(0)

    def acceptance(
        self, hidden: Tensor, weight: Tensor, teacher: Tensor, drafted: Tensor, distribution: Distribution
    ) -> Tensor:
        """Returns [2, tokens]: the chance that a sampled draft is accepted, and that the token `drafted` is."""
        if distribution.is_cut:
            return acceptance_rates(hidden, weight, teacher, drafted, distribution, self.tp_group, self.padding)
        if distribution.temperature != 1:
            hidden = hidden / distribution.temperature
            teacher = teacher / distribution.temperature
        of_sampled = 1 - linear_distances(hidden, weight, teacher, self.tp_group, self.padding)
        of_likeliest = (-self.token_losses(teacher, weight, drafted)).exp()
        return torch.stack([of_sampled, of_likeliest])

    def likeliest(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Returns each row's likeliest token."""
        return linear_argmax(hidden, weight, self.tp_group, self.padding)

    def token_losses(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Returns each row's cross-entropy."""
        return token_losses(hidden, weight, labels, self.tp_group, self.padding)

    def log_probs_and_entropy(self, hidden: Tensor, weight: Tensor, labels: Tensor, temperatures: Tensor) -> Tensor:
        """Returns [2, rows]: each label's log-probability at its row's temperature, and that row's entropy."""
        return log_probs_and_entropy(hidden, weight, labels, temperatures, self.tp_group, self.padding)

    def logits(self, hidden: Tensor, weight: Tensor, gathered: bool) -> Tensor:
        """Returns this TP rank's share of the padded vocabulary, or if `gathered` all of the real one."""
        logits = without_padding(F.linear(hidden, weight), self.padding)
        if not gathered:
            return logits
        return tensor_parallel.gather_from_tensor_model_parallel_region(logits, self.tp_group)[..., : self.vocab_size]

    def flattened(self, hidden: Tensor) -> Tensor:
        """Returns [seq * batch, hidden] on each TP rank. The backward pass sums the vocabulary shards' gradients."""
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp_group).flatten(0, 1)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group).flatten(0, 1)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        sharded = make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)
        for shard in sharded.values():
            shard.allow_shape_mismatch = True  # As with Megatron's embedding, the padding depends on TP.
        return sharded
