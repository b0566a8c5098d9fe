"""The same model from Megatron's own local modules, GPTModel and loss, with random weights, for its speed alone.

Megatron's GDN is built only with flash-linear-attention and specified only for Transformer Engine. Here it has local
linear layers, and the torch delta rule that Megatron keeps for its deterministic mode.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from benchmarks.sides import MTP_FACTOR
from mcore_qwen35.compat.device import quietly
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.groups import create_groups
from mcore_qwen35.trainer.settings import megatron_settings
from mcore_qwen35.trainer.step.optimizer import build_optimizer


def _model(run: Run, config: Any) -> GPTModel:
    model = run.architecture
    vars(gated_delta_net).update(HAVE_FLA=True, l2norm=lambda x: F.normalize(x, dim=-1))
    attention = get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=True, normalization="RMSNorm")
    gdn = copy.deepcopy(attention)
    linears = tensor_parallel.ColumnParallelLinear, WrappedTorchNorm, tensor_parallel.RowParallelLinear
    parts = gated_delta_net.GatedDeltaNetSubmodules(*linears)
    gdn.submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    layers = [attention if kind == "full_attention" else gdn for kind in model.layer_types]
    return GPTModel(
        config,
        TransformerBlockSubmodules(layers, layer_norm=WrappedTorchNorm),
        model.vocab_size,
        run.config.data.seq_length,
        share_embeddings_and_output_weights=model.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_percent=model.partial_rotary_factor,
        mtp_block_spec=get_gpt_mtp_block_spec(config, attention, use_transformer_engine=False),
    )


def stock_step(run: Run) -> Callable[[list[tuple[Tensor, Tensor]]], None]:
    settings = megatron_settings(run, "cpu")
    create_groups(run)
    config = replace(
        settings.transformer,
        pipeline_model_parallel_layout=None,
        perform_initialization=True,
        layernorm_zero_centered_gamma=False,  # torch's norm has no such form
        moe_grouped_gemm=False,
        deterministic_mode=True,
        mtp_loss_scaling_factor=MTP_FACTOR,
        finalize_model_grads_func=finalize_model_grads,
    )
    with quietly():
        model = DistributedDataParallel(config, settings.ddp, _model(run, config))
    config.no_sync_func = model.no_sync if settings.ddp.overlap_grad_reduce else None
    optimizer = build_optimizer(settings.optimizer, [model])

    def forward(documents: Any, model: Any) -> tuple[Tensor, Any]:
        ids, labels = next(documents)
        labels, length = F.pad(labels[:, 1:], (0, 1), value=-100), ids.shape[1]
        mask, future = (labels != -100).float(), torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        losses = model(ids, torch.arange(length)[None], future, labels=labels.clamp(min=0), loss_mask=mask)
        return losses, lambda losses: ((losses * mask).sum() / mask.sum(), None)

    def step(documents: list[tuple[Tensor, Tensor]]) -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(documents),
            model=model,
            num_microbatches=len(documents),
            seq_length=run.config.data.seq_length,
            micro_batch_size=1,
            forward_only=False,
        )
        optimizer.step()

    return step
