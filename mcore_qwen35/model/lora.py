"""Low-rank adapters beside a linear layer of either backend.

A fused layer holds several of Hugging Face's projections, and each has an A of its own, as in PEFT. So A is their
stack, and each row of B reads the rank-sized slice that belongs to its projection.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.kernels.experts import grouped_linear
from mcore_qwen35.model.architecture.trainable import LoraSection
from mcore_qwen35.model.backends import new_parameter, zero_centred_norm


class Adapter(nn.Module):
    """Adds `scale * B(A(x))` to a linear layer's output.

    Args:
        config: The model's config.
        lora: The adapter's scale and dropout.
        group: The TP or expert TP group that splits the linear layer.
        splits_rows: True for a column-parallel layer, whose B is split over `group`, and whose A is whole on each rank.
            False for a row-parallel one, where it is the other way round.
        a_shape, b_shape: Of this rank's parts of the two factors.
    """

    def __init__(
        self,
        config: TransformerConfig,
        lora: LoraSection,
        group: dist.ProcessGroup,
        splits_rows: bool,
        a_shape: tuple[int, ...],
        b_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.config = config
        self.group = group
        self.splits_rows = splits_rows
        self.scale = lora.scale
        self.dropout = lora.dropout
        self.is_enabled = True
        self.A = new_parameter(*a_shape, dtype=config.params_dtype)
        self.B = new_parameter(*b_shape, dtype=config.params_dtype)

    @property
    def whole_factor(self) -> nn.Parameter:
        return self.A if self.splits_rows else self.B

    def dropped(self, x: Tensor, stream: str | None) -> Tensor:
        """Applies dropout. `stream` names a Megatron RNG that differs over TP. Ranks with equal inputs give None."""
        if not (self.dropout and self.training):
            return x
        with tensor_parallel.get_cuda_rng_tracker().fork(stream) if stream else nullcontext():
            return F.dropout(x, self.dropout)

    def attach(self, linear: nn.Module) -> None:
        """Has every call of `linear` add this adapter's output to its own."""

        def add(module: nn.Module, arguments: tuple[Any, ...], output: tuple[Tensor, None]) -> tuple[Tensor, None]:
            if not self.is_enabled:
                return output
            return output[0] + self(module, *arguments), output[1]

        linear.register_forward_hook(add)


class DenseAdapter(Adapter):
    """Only rank-sized activations cross TP ranks."""

    def __init__(self, *arguments: Any, projection_of_row: list[int]) -> None:
        super().__init__(*arguments)
        self.reads: Tensor
        projections = range(len(self.A) // self.B.shape[1])
        # For each row of B, which of the stacked A's it reads.
        one_hot = [[own == projection for projection in projections] for own in projection_of_row]
        reads = torch.tensor(one_hot, device=self.A.device)
        self.register_buffer("reads", reads[:, :, None], persistent=False)
        split_factor = self.B if self.splits_rows else self.A
        vars(split_factor).update(tensor_model_parallel=True)
        vars(self.whole_factor).update(sequence_parallel=self.config.sequence_parallel)

    def forward(self, linear: Any, x: Tensor) -> Tensor:
        if hasattr(linear, "layer_norm_weight"):
            x = zero_centred_norm(self.config, x, linear.layer_norm_weight, self.config.layernorm_epsilon)
        input_is_split = self.config.sequence_parallel or not self.splits_rows
        low_rank = F.linear(self.dropped(x, "model-parallel-rng" if input_is_split else None), self.A)
        scaled = self._across_tp(low_rank) * self.scale
        block_diagonal_b = (self.B[:, None] * self.reads).flatten(1)
        return F.linear(scaled, block_diagonal_b)

    def _across_tp(self, x: Tensor) -> Tensor:
        """Runs the collective that the linear layer itself has, before its GEMM or after it."""
        if self.splits_rows:
            if self.config.sequence_parallel:
                return tensor_parallel.gather_from_sequence_parallel_region(x, group=self.group)
            return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.group)
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self.group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self.group)


class ExpertsAdapter(Adapter):
    """The dispatcher sums expert TP's partial outputs and input gradients, ours with the experts' own."""

    def __init__(self, *arguments: Any, allreduce: bool) -> None:
        super().__init__(*arguments)
        for factor in (self.A, self.B):
            vars(factor).update(tensor_model_parallel=True, allreduce=allreduce)
        # Megatron would tell the copies apart by their rank in attention's TP, not in expert TP.
        vars(self.whole_factor).update(shared=self.group.rank() > 0)

    def forward(self, linear: Any, x: Tensor, counts: Any) -> Tensor:
        counts = counts.tolist() if torch.is_tensor(counts) else counts
        whole = tensor_parallel.copy_to_tensor_model_parallel_region(self.whole_factor, group=self.group)
        a = whole if self.splits_rows else self.A
        b = self.B if self.splits_rows else whole
        x = self.dropped(x, tensor_parallel.get_expert_parallel_rng_tracker_name())
        low_rank = grouped_linear(x, counts, a) * self.scale
        return grouped_linear(low_rank, counts, b)
