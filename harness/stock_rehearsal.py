"""Rehearses one rank of Megatron's own GPTModel, with Transformer Engine's specs, as `check --rehearse` does ours.

It needs megatron-core 0.21, Transformer Engine and flash-linear-attention 0.6: `scripts/environment te-0.21.0`.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from harness.processes import run_process
from harness.scenarios import make_run
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.rehearsal.record import Request
from mcore_qwen35.planner.rehearsal.worker import start_hollow_gpu
from mcore_qwen35.trainer.config.run import Run

_STOCK = {
    "experimental_attention_variant": "gdn",
    "linear_attention_freq": 4,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "native",
}
# The fusions that NVIDIA's best recipes add. Megatron refuses its fused q/k norm and RoPE for gated attention.
# The dispatcher and the overlaps are the job's, and so the same on both sides.
_FUSIONS = {"gdn_pre_gated_delta_rule_fusion": True, "gdn_gated_output_norm_fusion": True, "bias_dropout_fusion": True}


def rehearse_stock(document: dict[str, Any], pipeline_rank: int, is_fused: bool = True) -> dict[str, Any]:
    """Returns the rank's `peak_bytes` and one step's counts, under the keys of `check --rehearse --json`."""
    fields = _STOCK | _FUSIONS if is_fused else _STOCK
    output, _ = run_process("-m", "harness.stock_rehearsal", json.dumps(document), pipeline_rank, json.dumps(fields))
    return dict(json.loads(output.splitlines()[-1]))


def _find_flash_linear() -> None:
    """Megatron looks for these functions where flash-linear-attention 0.5 had them."""
    from fla.modules.causal_conv1d.ops import causal_conv1d
    from fla.modules.norm.l2norm import l2norm
    from megatron.core.ssm.gated_delta_net import common, gdn

    from mcore_qwen35.kernels.flash_linear import functions

    rule = functions()["chunk_gated_delta_rule"]
    for module in (common, gdn):
        vars(module).update(chunk_gated_delta_rule=rule, causal_conv1d=causal_conv1d, l2norm=l2norm, HAVE_FLA=True)


def _stand_in_for_causal_conv1d() -> None:
    """Megatron's fused GDN calls this package's compiled backward pass: one kernel, which adds to a zeroed gradient."""
    from megatron.core.fusions import fused_pre_gated_delta_rule

    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS

    def backward(x: Any, weight: Any, bias: None, grad: Any, documents: Any, *others: Any) -> tuple[Any, ...]:
        _, _, d_x, _, _ = others
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
        COUNTS.launch("causal_conv1d backward", [x, weight, grad, d_x, d_weight])
        return d_x, d_weight.to(weight.dtype), None, None

    fused_pre_gated_delta_rule.causal_conv1d_bwd_function = backward


def _count_only_the_columns_used(run: Run) -> None:
    """Megatron's fused GDN kernels are given whole tensors, of which each reads or writes a few columns."""
    from mcore_qwen35.planner.virtual_gpu import counts

    model, tp = run.architecture, run.sizes.tp
    heads = model.linear_num_value_heads // tp
    values = heads * model.linear_value_head_dim
    convolved = 2 * model.linear_num_key_heads // tp * model.linear_key_head_dim + values
    projected = convolved + values + 2 * heads
    # Each kernel's whole width, and the columns used. The convolution is launched for q with k, and then for v.
    widths = {
        "_conv_silu_project_kernel": (projected, convolved // 2),
        "_conv_silu_project_thd_kernel": (projected, convolved // 2),
        "_compute_g_and_beta_kernel": (projected, 2 * heads),
        "_g_beta_backward_kernel": (projected, 2 * heads),
        "_z_layout_to_qkvzba_kernel": (projected, values),
        "_qk_l2norm_repeat_backward_kernel": (convolved, convolved - values),
        "_v_layout_to_conv_kernel": (convolved, values),
    }
    launch = counts.Counts.launch

    def narrowed(tensor: torch.Tensor, whole: int, used: int) -> torch.Tensor:
        axes = [axis for axis in range(1, tensor.dim()) if tensor.shape[axis] == whole and tensor.stride(axis) == 1]
        return tensor.narrow(axes[0], 0, used) if axes else tensor

    def launch_narrowed(self: Any, kernel: str, tensors: Any, flops: int = 0) -> None:
        if kernel in widths:
            tensors = [narrowed(tensor, *widths[kernel]) for tensor in {id(x): x for x in tensors}.values()]
        launch(self, kernel, tensors, flops)

    counts.Counts.launch = launch_narrowed
    counts._FILES[__file__] = None  # A launch is charged to Megatron's line, and not to this one.


def _packing(run: Run) -> Any:
    """Returns the bounds of a packed micro-batch, whose documents are each a sequence long, as our rehearsal's are."""
    from megatron.core.packed_seq_params import PackedSeqParams

    seq = run.config.data.seq_length
    tokens = seq * run.sizes.micro_batch
    bounds = torch.arange(0, tokens + 1, seq, dtype=torch.int32, device="cuda")
    return PackedSeqParams("thd", bounds, bounds, max_seqlen_q=seq, max_seqlen_kv=seq, total_tokens=tokens)


def _chunks(run: Run, config: Any, pipeline_rank: int) -> Iterator[torch.nn.Module]:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    model = run.architecture
    for plan in run.placement.stages_of(pipeline_rank):
        # Megatron would copy the stage's last layer for the head, which may be GDN or absent.
        attention = specs.get_transformer_layer_with_experimental_attention_variant_spec(config)[-1]
        yield GPTModel(
            config,
            specs.get_transformer_block_with_experimental_attention_variant_spec(config, plan.vp_stage),
            model.vocab_size,
            run.config.data.seq_length,
            pre_process=plan.embeds_input,
            post_process=plan.has_loss,
            share_embeddings_and_output_weights=model.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_percent=model.partial_rotary_factor,
            mtp_block_spec=get_gpt_mtp_block_spec(config, attention, True, vp_stage=plan.vp_stage),
            vp_stage=plan.vp_stage,
        ).cuda()


def _rehearse(run: Run, pipeline_rank: int, fields: dict[str, Any]) -> dict[str, Any]:
    from megatron.core.config import set_experimental_flag
    from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from mcore_qwen35.compat.communicator import PlannedCommunicator
    from mcore_qwen35.compat.device import quietly
    from mcore_qwen35.planner.rehearsal.rank import extrapolated
    from mcore_qwen35.planner.rehearsal.routing import force_routing
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY
    from mcore_qwen35.trainer.groups import create_groups
    from mcore_qwen35.trainer.settings import megatron_settings
    from mcore_qwen35.trainer.step.optimizer import build_optimizer

    sizes, seq = run.sizes, run.config.data.seq_length
    rank = pipeline_rank * sizes.world // sizes.pp
    dist.init_process_group("nccl", store=dist.HashStore(), rank=rank, world_size=sizes.world)
    if experts := run.architecture.experts:
        force_routing(experts.num_experts, sizes.ep)
    settings, groups = megatron_settings(run, "cuda"), create_groups(run)
    set_experimental_flag(True)  # As ours does, for the kernel that reads DeepEP's indices.
    _find_flash_linear()
    _stand_in_for_causal_conv1d()
    _count_only_the_columns_used(run)
    with quietly():
        layout = run.placement.layout.as_lists()
        config = replace(settings.transformer, pipeline_model_parallel_layout=layout, **fields)
        chunks = [DistributedDataParallel(config, settings.ddp, each) for each in _chunks(run, config, pipeline_rank)]
    config.finalize_model_grads_func = finalize_model_grads
    if settings.ddp.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
    optimizer = build_optimizer(settings.optimizer, chunks)
    tokens = torch.zeros(sizes.micro_batch, seq, dtype=torch.int64, device="cuda")
    positions, mask = torch.arange(seq, device="cuda").expand_as(tokens), torch.ones(tokens.shape, device="cuda")
    packing = _packing(run) if run.config.data.packing else None
    rows = seq // (sizes.tp if sizes.sequence_parallel else 1)

    def forward(_: object, chunk: Any, return_schedule_plan: bool = False) -> tuple[Any, Any]:
        call = chunk.build_schedule_plan if return_schedule_plan else chunk
        losses = call(tokens, positions, None, labels=tokens, loss_mask=mask, packed_seq_params=packing)
        return losses, lambda losses: ((losses * mask).sum() / mask.sum(), None)

    def shape_of(names: tuple[str, ...], _: int) -> tuple[int, ...]:
        return len(names) * rows, sizes.micro_batch, config.hidden_size

    tallies, steps = [], Request(run, (pipeline_rank,), Rows()).steps
    for microbatches in steps:
        COUNTS.clear()
        optimizer.zero_grad()
        for chunk in chunks:
            chunk.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None] * len(chunks),
            model=chunks,
            num_microbatches=microbatches,
            seq_length=seq,
            micro_batch_size=sizes.micro_batch,
            forward_only=False,
            # The other ranks are absent, and can't send their tensors' shapes.
            p2p_communicator=PlannedCommunicator(groups.pp, config, run.placement, microbatches, shape_of),
            pg_collection=groups,
        )
        optimizer.step()
        tallies.append({name: counter.copy() for name, counter in vars(COUNTS).items()})
    counts = {name: Counter(each) for name, each in extrapolated(tallies, steps, sizes.microbatches).items()}
    by_line = {name: dict(counter.most_common(30)) for name, counter in counts.items()}
    return {name: counter.total() for name, counter in counts.items()} | {"peak_bytes": MEMORY.peak, "by_line": by_line}


if __name__ == "__main__":
    start_hollow_gpu(job := make_run(json.loads(sys.argv[1])))
    print(json.dumps(_rehearse(job, int(sys.argv[2]), json.loads(sys.argv[3]))))
