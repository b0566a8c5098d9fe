"""Makes a run's TransformerConfig, with the defaults and checks that depend on its data and batch sizes."""

import torch
from megatron.core.fp8_utils import get_fp8_align_size
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.compat.packages import Backend
from mcore_qwen35.compat.versions import check_recompute, require_support
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.model.attention_kernel import choose_attention_kernel
from mcore_qwen35.model.config import apply_process_settings, make_config
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, Run
from mcore_qwen35.trainer.fields import typed_fields
from mcore_qwen35.trainer.gpu.cuda_graphs import check_graphs

_BULK_OVERLAPS = ("tp_comm_bulk_dgrad", "tp_comm_bulk_wgrad")


def transformer_config(run: Run, backend: Backend, device_type: str) -> TransformerConfig:
    if any(key.startswith("cuda_graph_") for key in run.config.megatron):
        require_support("megatron.cuda_graph_impl")
    asked, sizes = typed_fields("megatron", run.config.megatron), run.sizes
    if gathers := run.config.ddp.get("fp8_param_gather"):
        asked.setdefault("fp8_param", True)
    if gathers is not None and bool(gathers) != asked.get("fp8_param", False):
        raise UserError("megatron.fp8_param and ddp.fp8_param_gather are one setting, and they disagree. Give it once.")
    trainable = run.config.train.trainable
    if asked.get("fp8_param") and (
        trainable.language_model != "full" or (run.placement.has_mtp and trainable.mtp != "full")
    ):
        raise UserError(
            "megatron.fp8_param needs all of the language model and its head to train. A frozen weight has no master "
            "copy, so checkpoints and exports would hold it rounded to 8 bits."
        )
    if asked.get("fp8_param") and run.config.model.dtype != "bfloat16":
        raise UserError(
            "megatron.fp8_param needs model.dtype: bfloat16. Megatron keeps no master copy of fp32 weights."
        )
    if asked.get("moe_shared_expert_overlap") and run.config.train.trainable.has_adapters:
        raise UserError(
            "megatron.moe_shared_expert_overlap would bypass the TP exchanges of LoRA's adapters. Remove it."
        )
    if asked.get("apply_rope_fusion") and rotates_rows_apart(run):
        raise UserError("megatron.apply_rope_fusion with images needs data.packing, or train.micro_batch_size: 1.")
    interleaved, working = run.placement.layout.vp_size > 1, choose_group_size(sizes.microbatches, sizes.pp)
    defaults = {
        # gloo still reads a tensor after an overlapped send returns.
        "deallocate_pipeline_outputs": device_type != "cpu" or not asked.get("overlap_p2p_comm"),
        "microbatch_group_size_per_vp_stage": working if interleaved else sizes.pp,
        **dict.fromkeys(_BULK_OVERLAPS, trainable.language_model == "full" and not asked.get("delay_wgrad_compute")),
        **({"apply_rope_fusion": False} if rotates_rows_apart(run) else {}),
    }
    parallel = {
        "tensor_model_parallel_size": sizes.tp,
        "sequence_parallel": sizes.sequence_parallel,
        "context_parallel_size": sizes.cp,
        "expert_model_parallel_size": sizes.ep,
        "expert_tensor_parallel_size": sizes.etp,
    }
    dtype = getattr(torch, run.config.model.dtype)
    config = make_config(run.architecture, run.placement, parallel, dtype, backend, device_type, asked, defaults)
    group = config.microbatch_group_size_per_vp_stage
    if interleaved and not is_valid_group_size(group, sizes.microbatches, sizes.pp):
        raise UserError(
            f"megatron.microbatch_group_size_per_vp_stage {group} leaves a group of fewer than PP ({sizes.pp}) out of "
            f"{sizes.microbatches} micro-batches. Remove it, or use {working}."
        )
    layers = [len(stage.layers) for stage in run.placement.stages]
    check_recompute(config, None if LAYOUT_KEY in run.open_keys else layers)
    if config.cuda_graph_impl != "none":
        check_graphs(run, config)
    if config.fp8:
        check_fp8_sizes(config.fp8_recipe, run)
    return config


def attention_kernel_of(run: Run, config: TransformerConfig, device: torch.device) -> str:
    """It may change `config`, so call it on the one that the model is built with."""
    apply_process_settings(config)  # Some kernels are not deterministic.
    data = run.config.data
    return choose_attention_kernel(config, data.seq_length, run.sizes.micro_batch, data.packing, device)


def rotates_rows_apart(run: Run) -> bool:
    """With images, each row of a micro-batch has its own positions, and the fused RoPE takes one set for all."""
    return bool(run.vision) and run.sizes.micro_batch > 1 and not run.config.data.packing


def check_fp8_sizes(recipe: str, run: Run) -> None:
    """Transformer Engine would say so only in the first forward pass."""
    model, sizes, unit = run.architecture, run.sizes, get_fp8_align_size(recipe)
    tokens = run.config.data.seq_length * sizes.micro_batch // sizes.cp // (sizes.tp if sizes.sequence_parallel else 1)
    keys, heads = model.linear_num_key_heads * model.linear_key_head_dim, model.linear_num_value_heads
    rows = 2 * (keys + heads * model.linear_value_head_dim + heads)
    problem = f"megatron.fp8 with the {recipe} recipe needs multiples of {unit}"
    if rows // sizes.tp % unit:
        working = [str(tp) for tp in range(1, sizes.tp) if rows % (tp * unit) == 0 and sizes.tp % tp == 0]
        remedy = f"Use TP {' or '.join(working)}" if working else "Use another recipe, or no FP8"
        raise UserError(f"{problem}, and GDN's input projection has {rows // sizes.tp} rows on a TP rank. {remedy}.")
    if tokens % unit:
        raise UserError(f"{problem}, and a rank has {tokens} tokens in a micro-batch. Change data.seq_length.")
