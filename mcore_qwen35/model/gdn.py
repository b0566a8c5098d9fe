"""Gated DeltaNet, with the parameters and checkpoint keys of Megatron's own.

We don't use Megatron's module. It needs flash-linear-attention even to be built, its support for packing and CP differs
from version to version, and it stores its output norm zero-centred, which Qwen3.5's is not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from mcore_qwen35.compat.offload import offloaded
from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.compat.versions import wait_for_own_parameters
from mcore_qwen35.kernels import flash_linear, fused
from mcore_qwen35.kernels.causal_conv import causal_conv
from mcore_qwen35.kernels.delta_rule import delta_rule
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.gdn_heads import GdnHeads, RuleInputs
from mcore_qwen35.kernels.norm import rms_norm
from mcore_qwen35.model.backends import new_parameter
from mcore_qwen35.model.context_parallel import share_of_heads, to_all_heads, to_whole_sequence, with_earlier_tokens
from mcore_qwen35.model.microbatch import Packing

IN_PROJ_PARTS = ("query", "key", "value", "z", "beta", "alpha")


@dataclass
class GatedDeltaNetSubmodules:
    in_proj: type  # with the layer's input norm
    out_proj: type


class _Conv(nn.Module):
    def __init__(self, config: TransformerConfig, sections: list[int], cp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.sections = sections
        self.cp_group = cp_group
        self.weight = new_parameter(sum(sections), 1, config.linear_conv_kernel_dim, dtype=config.params_dtype)

    def forward(self, x: Tensor, documents: Documents | None) -> Tensor:
        weight = share_of_heads(self.weight[:, 0], self.sections, self.cp_group)
        return causal_conv(x, weight, documents)


class _GatedNorm(nn.Module):
    """The output norm. Its weight is not zero-centred, and is fp32 whatever the model's dtype, as in the releases."""

    def __init__(self, config: TransformerConfig, tp_group: dist.ProcessGroup, is_fused: bool) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon
        self.tp_group = tp_group
        self.kernel = fused.gated_rms_norm if is_fused else rms_norm
        self.weight = new_parameter(config.linear_value_head_dim, dtype=torch.float32)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        # Each TP rank norms its own heads, so the weight's gradient is a sum over TP, with or without SP.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight, group=self.tp_group)
        heads = (-1, len(weight))
        return self.kernel(x.unflatten(-1, heads), weight, self.eps, gate.unflatten(-1, heads)).flatten(-2)


class GatedDeltaNet(MegatronModule):
    """The linear-attention mixer: a projection, a short convolution, the delta rule, a gated norm and a projection."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: GatedDeltaNetSubmodules,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.tp_group = pg_collection.tp
        self.cp_group = pg_collection.cp
        tp = self.tp_group.size()
        heads = config.linear_num_value_heads // tp
        self.heads = GdnHeads(
            config.linear_num_key_heads // tp, config.linear_key_head_dim, heads, config.linear_value_head_dim
        )
        self.sections = self.heads.sections  # this TP rank's rows of each of IN_PROJ_PARTS
        self.is_fused = uses_flash_linear(config, torch.device(torch.cuda.current_device()).type)
        linear = {"config": config, "bias": False, "is_expert": False, "tp_group": self.tp_group}
        self.in_proj = submodules.in_proj(
            config.hidden_size,
            sum(self.sections) * tp,
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            # Not the shared expert's buffers, from which its delayed weight gradients have yet to be computed.
            tp_comm_buffer_name="qkv",
            **linear,
        )
        self.conv1d = _Conv(config, self.sections[:3], self.cp_group)
        self.dt_bias = new_parameter(heads, dtype=config.params_dtype)
        self.A_log = new_parameter(heads, dtype=torch.float32)
        self.out_norm = _GatedNorm(config, self.tp_group, self.is_fused)
        self.out_proj = submodules.out_proj(
            config.linear_num_value_heads * config.linear_value_head_dim,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_comm_buffer_name="proj",
            **linear,
        )

    def forward(
        self, hidden: Tensor, positions: Tensor | None = None, *, packed_seq_params: Packing | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        """A CUDA graph's inputs have fixed shapes. So it gives packed documents by their tokens' `positions` alone."""
        documents = packed_seq_params.documents if packed_seq_params else None
        if documents:
            positions = documents.positions
        if not self.is_fused:
            mixed, gate = self._mix_with_torch(hidden, documents)
        elif self.cp_group.size() > 1:
            mixed, gate = self._mix_fused_across_ranks(hidden, positions)
        else:
            mixed, gate = self._mix_fused(hidden, positions, documents)
        return self.project_back(mixed, gate)

    def _mix_fused(
        self, hidden: Tensor, positions: Tensor | None, documents: Documents | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the delta rule's output and its gate, from the GPU's kernels."""
        projected, _ = offloaded(self.config, "qkv_linear", self.in_proj, hidden)
        inputs, gate = self._fused_rule_inputs(projected, positions)
        if positions is not None and documents is None:
            inputs = flash_linear.forgetting_between_documents(inputs, positions)
        return self._run_rule(partial(flash_linear.delta_rule, documents=documents), inputs), gate

    def _mix_fused_across_ranks(self, hidden: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Does the same for this CP rank's run of the tokens. `positions` are those of the whole sequence."""
        group = self.cp_group
        projected, _ = offloaded(self.config, "qkv_linear", self.in_proj, hidden)
        is_packed = positions is not None
        if positions is None:
            positions = torch.arange(len(projected) * group.size(), device=projected.device)
        own_positions = positions.chunk(group.size())[group.rank()]
        projected = with_earlier_tokens(projected, self.config.linear_conv_kernel_dim - 1, group)
        inputs, gate = self._fused_rule_inputs(projected, own_positions)
        if is_packed:
            inputs = flash_linear.forgetting_between_documents(inputs, own_positions)
        return self._run_rule(partial(flash_linear.delta_rule_across_ranks, group=group), inputs), gate

    def _fused_rule_inputs(self, projected: Tensor, positions: Tensor | None) -> tuple[RuleInputs, Tensor]:
        wait_for_own_parameters(self.conv1d)
        return fused.gdn_inputs(projected, self.conv1d.weight, self.A_log, self.dt_bias, self.heads, positions)

    def _run_rule(self, rule: Callable[[RuleInputs], Tensor], inputs: RuleInputs) -> Tensor:
        # Megatron's offload marks where a module begins by passing one of its input tensors through.
        output = offloaded(self.config, "core_attn", lambda q: rule(inputs._replace(q=q)), inputs.q)
        return output.flatten(2)

    def _mix_with_torch(self, hidden: Tensor, documents: Documents | None) -> tuple[Tensor, Tensor]:
        """Returns the delta rule's output and its gate, from kernels that run anywhere."""
        cp = self.cp_group.size()
        qkv, gate, beta, alpha = self.project(hidden)
        if cp > 1:
            widths_on_cp_rank = [part.shape[-1] // cp for part in (qkv, beta, alpha)]
            whole = to_whole_sequence([*qkv.split(self.sections[:3], dim=-1), beta, alpha], self.cp_group)
            qkv, beta, alpha = whole.split(widths_on_cp_rank, dim=-1)
        inputs = self.rule_inputs(self.conv1d(qkv, documents), beta, alpha)
        output = offloaded(self.config, "core_attn", delta_rule, *inputs, documents)
        return to_all_heads(output.flatten(2), self.cp_group), gate

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Returns the convolution's input, the output's gate, beta and alpha."""
        projected, _ = offloaded(self.config, "qkv_linear", self.in_proj, hidden)
        qkv_width = sum(self.sections[:3])
        return projected.split([qkv_width, *self.sections[3:]], dim=-1)

    def rule_inputs(
        self, convolved: Tensor, beta: Tensor, alpha: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Returns the delta rule's queries, keys, values, log decay and beta, for this CP rank's heads."""
        q, k, v = convolved.split([width // self.cp_group.size() for width in self.sections[:3]], dim=-1)
        q = q.unflatten(-1, (-1, self.config.linear_key_head_dim))
        k = k.unflatten(-1, (-1, self.config.linear_key_head_dim))
        a_log = share_of_heads(self.A_log, self.sections[-1:], self.cp_group)
        dt_bias = share_of_heads(self.dt_bias, self.sections[-1:], self.cp_group)
        log_decay = -a_log.exp() * F.softplus(alpha.float() + dt_bias)
        v = v.unflatten(-1, (beta.shape[-1], -1))
        return q, k, v, log_decay, beta.sigmoid()

    def project_back(self, mixed: Tensor, gate: Tensor) -> tuple[Tensor, None]:
        """Applies the gated norm and the output projection to the delta rule's output."""
        return offloaded(self.config, "attn_proj", self.out_proj, self.out_norm(mixed, gate))

    def backward_dw(self) -> None:
        """Computes the weights' gradients that `delay_wgrad_compute` has put off."""
        self.out_proj.backward_dw()
        self.in_proj.backward_dw()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        by_head = {"A_log": self.A_log, "dt_bias": self.dt_bias, "conv1d.weight": self.conv1d.weight}
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state |= make_sharded_tensors_for_checkpoint(
            by_head, prefix, dict.fromkeys(by_head, 0), sharded_offsets, **groups
        )
        for name, sections in (("in_proj.weight", self.sections), ("conv1d.weight", self.sections[:3])):
            state[prefix + name] = _by_part(state[prefix + name], sections, self.tp_group)
        return state


def _by_part(whole: ShardedTensor, sections: list[int], tp_group: dist.ProcessGroup) -> ShardedTensorFactory:
    """A TP rank holds its heads of every part, so each part is a tensor of its own in a checkpoint."""

    def split(key: str, local: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
        share = (0, tp_group.rank(), tp_group.size())
        return [
            ShardedTensor.from_rank_offsets(f"{key}.{name}", part, share, replica_id=replica_id)
            for name, part in zip(IN_PROJ_PARTS, local.detach().split(sections), strict=False)
        ]

    return ShardedTensorFactory(whole.key, whole.data, split, torch.cat, whole.replica_id)
