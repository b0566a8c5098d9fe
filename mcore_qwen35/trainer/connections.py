"""Makes NCCL's connections, and the buffers of TP's overlap, before the first step.

NCCL allocates a group's buffers at its first collective, and those for a peer at their first transfer. In a step many
of those come after the activations' peak, when torch's allocator holds all the memory and NCCL can't take any from it.
"""

import contextlib
import copy
import sys
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.trainer.config.sizes import Sizes

if TYPE_CHECKING:
    from mcore_qwen35.trainer.step.trainer import Trainer

# The attributes in which a bucket group of Megatron's DDP may hold a process group.
_BUCKET_GROUPS = (
    "data_parallel_group",
    "intra_distributed_optimizer_instance_group",
    "inter_distributed_optimizer_instance_group",
)


def connect_ranks(trainer: "Trainer") -> None:
    """Uses each group and pipeline link that a step will, and no other, since each one takes memory."""
    device = trainer.pipeline.device
    for group in _groups_of_a_step(trainer):
        # NCCL connects each algorithm when it first picks it: a tree for this small sum, and a ring for the gather.
        value = torch.zeros(1, device=device)
        dist.all_reduce(value, group=group)
        dist.all_gather([torch.empty_like(value) for _ in range(group.size())], value, group=group)
    if trainer.groups.pp.size() > 1:
        _connect_pipeline(trainer.groups.pp, trainer.settings.transformer, device)


def _groups_of_a_step(trainer: "Trainer") -> list[dist.ProcessGroup]:
    """Returns those that the layers themselves don't use. All ranks list them in the order of their making."""
    groups = [dist.group.WORLD, trainer.groups.dp_cp, trainer.groups.tp]
    groups += trainer.stages[0].replica_groups.values()
    groups += [part.get_grad_stats_parallel_group() for part in trainer.optimizer.chained_optimizers]
    for chunk in trainer.pipeline.chunks:
        for buckets in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
            groups += [getattr(buckets, name, None) for name in _BUCKET_GROUPS]
    used = {group for group in groups if group is not None and group.size() > 1}
    return [group for group in dist.distributed_c10d._world.pg_map if group in used]


def _connect_pipeline(pp_group: dist.ProcessGroup, config: TransformerConfig, device: torch.device) -> None:
    """Megatron's own calls send a tensor each way, so they pick the same communicators as its schedules will."""
    config = copy.copy(config)
    config.mtp_standalone = False
    config.variable_seq_lengths = False
    communicator = P2PCommunicator(pp_group, config)
    is_ring = config.virtual_pipeline_model_parallel_size is not None
    has_previous = is_ring or pp_group.rank() > 0
    has_next = is_ring or pp_group.rank() < pp_group.size() - 1
    sent = torch.zeros(1, dtype=config.pipeline_dtype, device=device)
    communicator.send_forward_recv_forward(sent if has_next else None, has_previous, sent.shape)
    communicator.send_backward_recv_backward(sent if has_previous else None, has_next, sent.shape)


def start_userbuffers(config: TransformerConfig, sizes: Sizes, seq_length: int) -> None:
    """Makes the buffers for `tp_comm_overlap`, which Megatron-Core leaves to its caller. All ranks call it once."""
    from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

    modes = []
    if config.fp8:
        modes.append(UserBufferQuantizationMode.FP8)
    if not config.fp8 or config.first_last_layers_bf16:
        modes.append(UserBufferQuantizationMode.NONE)
    tokens = seq_length * sizes.micro_batch // sizes.cp
    dgrads = {name: {"method": "ring_exchange"} for name in ("qkv_dgrad", "fc1_dgrad")}
    with contextlib.redirect_stdout(sys.stderr):
        initialize_ub(
            [tokens, config.hidden_size],
            sizes.tp,
            quantization_modes=modes,
            ub_cfgs=dgrads if config.tp_comm_overlap_rs_dgrad else None,
            bootstrap_backend=config.tp_comm_bootstrap_backend,
        )
