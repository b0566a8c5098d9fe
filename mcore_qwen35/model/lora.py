"""Low-rank adapters beside a linear layer of either backend.

A fused layer holds several of Hugging Face's projections, and each has an A of its own, as in PEFT. So A is their
stack, and each row of B reads the rank-sized slice that belongs to its projection.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.kernels.experts import grouped_linear
from mcore_qwen35.model.architecture.trainable import LoraSection
from mcore_qwen35.model.backends import new_parameter, zero_centred_norm


class Adapter(nn.Module):
    """The factor on the side that TP splits is split with it; the other is whole on each rank of `group`."""

    def __init__(
        self,
        config: TransformerConfig,
        lora: LoraSection,
        group: Any,
        splits_rows: bool,
        a_shape: tuple[int, ...],
        b_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.config, self.scale, self.group, self.splits_rows = config, lora.scale, group, splits_rows
        self.dropout = lora.dropout
        self.A, self.B = (new_parameter(*shape, dtype=config.params_dtype) for shape in (a_shape, b_shape))

    @property
    def whole_factor(self) -> nn.Parameter:
        return self.A if self.splits_rows else self.B

    def dropped(self, x: Tensor, stream: str | None) -> Tensor:
        """`stream` names one of Megatron's generators that differ over TP. Ranks that hold the same input name none."""
        if not (self.dropout and self.training):
            return x
        with tensor_parallel.get_cuda_rng_tracker().fork(stream) if stream else nullcontext():
            return F.dropout(x, self.dropout)

    def attach(self, linear: nn.Module) -> None:
        def add(module: nn.Module, arguments: tuple[Any, ...], output: tuple[Tensor, None]) -> tuple[Tensor, None]:
            return output[0] + self(module, *arguments), output[1]

        linear.register_forward_hook(add)


class DenseAdapter(Adapter):
    """Only rank-sized activations cross TP ranks."""

    def __init__(self, *arguments: Any, projection_of_row: list[int]) -> None:
        super().__init__(*arguments)
        self.reads: Tensor
        count = len(self.A) // self.B.shape[1]
        reads = torch.tensor(
            [[row == index for index in range(count)] for row in projection_of_row], device=self.A.device
        )
        self.register_buffer("reads", reads[:, :, None], persistent=False)
        split_factor = self.B if self.splits_rows else self.A
        vars(split_factor).update(tensor_model_parallel=True)
        vars(self.whole_factor).update(sequence_parallel=self.config.sequence_parallel)

    def forward(self, linear: Any, x: Tensor) -> Tensor:
        if hasattr(linear, "layer_norm_weight"):
            x = zero_centred_norm(self.config, x, linear.layer_norm_weight, self.config.layernorm_epsilon)
        is_split = self.config.sequence_parallel or not self.splits_rows
        low = F.linear(self.dropped(x, "model-parallel-rng" if is_split else None), self.A)
        across_tp = {
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
        }[self.splits_rows, self.config.sequence_parallel]
        return F.linear(across_tp(low, group=self.group) * self.scale, (self.B[:, None] * self.reads).flatten(1))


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
        a, b = (whole, self.B) if self.splits_rows else (self.A, whole)
        x = self.dropped(x, tensor_parallel.get_expert_parallel_rng_tracker_name())
        return grouped_linear(grouped_linear(x, counts, a) * self.scale, counts, b)
