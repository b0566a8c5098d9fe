"""A decoder layer of the torch backend, run over its caches."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from mcore_qwen35.kernels.experts import per_expert_gemm
from mcore_qwen35.model.backends import NormColumnLinear, RMSNorm
from mcore_qwen35.model.cached.attention import CachedAttention
from mcore_qwen35.model.cached.batch import Batch
from mcore_qwen35.model.cached.gdn import CachedGdn
from mcore_qwen35.model.gdn import GatedDeltaNet


class CachedLayer:
    """One of Megatron's `TransformerLayer`s, with caches for `slots` requests."""

    def __init__(self, layer: Any, slots: int) -> None:
        self._layer = layer
        mixer = layer.self_attention
        self.mixer = CachedGdn(mixer, slots) if isinstance(mixer, GatedDeltaNet) else CachedAttention(mixer, slots)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = hidden + self.mixer(hidden, batch)
        mlp = self._layer.mlp
        if not self._layer.config.num_moe_experts:
            return hidden + _mlp(mlp, hidden)
        normed = self._layer.pre_mlp_layernorm(hidden)
        shared = mlp.shared_experts
        hidden = hidden.addcmul(_mlp(shared, normed), F.linear(normed, shared.gate_weight).sigmoid_())
        return hidden.add_(_routed_experts(mlp, normed[:, 0])[:, None])


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.linear_fc1(x)[0].chunk(2, dim=-1)
    return mlp.linear_fc2(F.silu(gate).mul_(up))[0]


def _routed_experts(moe: Any, x: Tensor) -> Tensor:
    """Every rank of a stage has all the tokens, so none is dispatched: each runs its own experts, and all add up."""
    experts = moe.experts
    top_k = moe.config.moe_router_topk
    fc1 = experts.linear_fc1.weight
    fc2 = experts.linear_fc2.weight
    logits, chosen = F.linear(x.float(), moe.router.weight.float()).topk(top_k)

    # Sorted by expert, the choices of this rank's experts are one run.
    chosen, order = chosen.flatten().sort()
    all_counts = chosen.bincount(minlength=moe.config.num_moe_experts).tolist()
    first_expert = experts.groups.ep.rank() * len(fc1)
    counts = all_counts[first_expert : first_expert + len(fc1)]
    first_choice = sum(all_counts[:first_expert])
    order = order[first_choice : first_choice + sum(counts)]
    tokens = order // top_k

    gate, up = per_expert_gemm(x.index_select(0, tokens), counts, fc1.mT).chunk(2, dim=-1)
    activated = F.silu(gate).mul_(up)
    activated.mul_(logits.softmax(-1).take(order)[:, None])
    outputs = per_expert_gemm(activated, counts, fc2.mT)
    total = torch.zeros_like(x, dtype=torch.float32).index_add_(0, tokens, outputs.float())
    if experts.groups.tp_ep.size() > 1:
        dist.all_reduce(total, group=experts.groups.tp_ep)
    return total.to(x.dtype)


def bypass_autograd(stage: nn.Module, eps: float) -> None:
    """Gives the norms and linear layers forwards that skip Megatron's autograd functions. Load the weights first."""
    for module in stage.modules():
        forward = _direct_forward(module, eps)
        if forward:
            vars(module).update(forward=forward)


def _direct_forward(module: Any, eps: float) -> Any:
    if isinstance(module, RMSNorm):
        return partial(_normed, 1 + module.weight.float(), eps)
    if isinstance(module, NormColumnLinear):
        norm = partial(_normed, 1 + module.layer_norm_weight.float(), eps)
        return partial(_linear, module.weight, norm, None)
    if isinstance(module, RowParallelLinear) and module.tp_group.size() > 1:
        return partial(_linear, module.weight, None, module.tp_group)
    if isinstance(module, ColumnParallelLinear | RowParallelLinear):
        return partial(_linear, module.weight, None, None)
    return None


def _normed(scale: Tensor, eps: float, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)


def _linear(weight: Tensor, norm: Any, summed_over: Any, x: Tensor) -> tuple[Tensor, None]:
    output = F.linear(norm(x) if norm else x, weight)
    if summed_over:
        dist.all_reduce(output, group=summed_over)
    return output, None
