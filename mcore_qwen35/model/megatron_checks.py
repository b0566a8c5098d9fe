"""Refuses the `megatron:` settings that Megatron would pass over, or fail on only once the run is under way."""

from fnmatch import fnmatchcase
from typing import Any

from megatron.core.fp8_utils import get_fp8_align_size
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.config.run import LAYOUT_KEY, Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.runtime.packages import INSTALL_APEX, INSTALL_GPU_EXTRA, Backend, has_apex, is_installed
from mcore_qwen35.runtime.versions import check_p2p, check_recompute

# Settings that only Transformer Engine's modules or kernels carry out.
_NEED_TRANSFORMER_ENGINE = (
    "fp8",
    "fp4",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "cpu_offloading",
    "apply_rope_fusion",
    "moe_permute_fusion",
    "moe_router_fusion",
    "use_te_activation_func",
    "use_grouped_gemm_for_shared_expert",
    "symmetric_ar_type",
    "attention_backend",
)
_NEED_A_GPU = (
    "moe_shared_expert_overlap",
    "moe_enable_deepep",
    "use_ring_exchange_p2p",
    "pipeline_model_parallel_comm_backend",
)
_RECOMPUTABLE = {"core_attn", "layernorm", "mlp", "moe", "shared_experts", "moe_act"}
_ROUTER_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
# Settings that Megatron passes over unless another is on.
_SWITCHES = {
    "fp8_*": "fp8",
    "fp4_*": "fp4",
    "recompute_[mn]*": "recompute_granularity",
    "cpu_offloading_*": "cpu_offloading",
}


def check_asked(asked: dict[str, Any], run: Run, backend: Backend, device_type: str) -> None:
    _check_support(asked, run, backend, device_type)
    _check_values(asked)


def check_made(config: TransformerConfig, run: Run) -> None:
    _check_pipeline(config, run)
    layers = [len(stage.layers) for stage in run.placement.stages]
    check_recompute(config, None if LAYOUT_KEY in run.open_keys else layers)
    if config.fp8:
        _check_fp8_sizes(config, run)


def rotates_rows_apart(run: Run) -> bool:
    """With images, each row of a micro-batch has its own positions, and the fused RoPE takes one set for all."""
    return bool(run.vision) and run.sizes.micro_batch > 1 and not run.config.data.packing


def _check_values(asked: dict[str, Any]) -> None:
    for key, value in asked.items():
        for pattern, switch in _SWITCHES.items():
            if fnmatchcase(key, pattern) and not asked.get(switch):
                raise UserError(f"megatron.{key} has no effect without megatron.{switch}. Set that too, or remove it.")
        numbers = [number for number in _as_list(value) if type(number) in (int, float)]
        if numbers and (min(numbers) < 0 or (key.endswith("_dropout") and max(numbers) >= 1)) and key != "fp8_margin":
            raise UserError(f"megatron.{key} is {value}, which is out of range.")
    if asked.get("recompute_num_layers") == 0:
        raise UserError("megatron.recompute_num_layers must be at least 1.")
    kinds = asked.get("moe_router_load_balancing_type", "aux_loss")
    if unknown := [kind for kind in _as_list(kinds) if kind not in _ROUTER_LOSSES]:
        raise UserError(
            f"megatron.moe_router_load_balancing_type is {unknown[0]!r}; it takes {', '.join(_ROUTER_LOSSES)}."
        )
    if isinstance(asked.get("moe_aux_loss_coeff"), list) and not isinstance(kinds, list):
        raise UserError("megatron.moe_aux_loss_coeff is a list only beside a list of moe_router_load_balancing_type.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_fp8_sizes(config: TransformerConfig, run: Run) -> None:
    """Transformer Engine would say so only in the first forward pass."""
    model, sizes, unit = run.architecture, run.sizes, get_fp8_align_size(config.fp8_recipe)
    tokens = run.config.data.seq_length * sizes.micro_batch // sizes.cp // (sizes.tp if sizes.sequence_parallel else 1)
    keys, heads = model.linear_num_key_heads * model.linear_key_head_dim, model.linear_num_value_heads
    rows = 2 * (keys + heads * model.linear_value_head_dim + heads)
    problem = f"megatron.fp8 with the {config.fp8_recipe} recipe needs multiples of {unit}"
    if rows // sizes.tp % unit:
        working = [str(tp) for tp in range(1, sizes.tp) if rows % (tp * unit) == 0 and sizes.tp % tp == 0]
        remedy = f"Use TP {' or '.join(working)}" if working else "Use another recipe, or no FP8"
        raise UserError(f"{problem}, and GDN's input projection has {rows // sizes.tp} rows on a TP rank. {remedy}.")
    if tokens % unit:
        raise UserError(f"{problem}, and a rank has {tokens} tokens in a micro-batch. Change data.seq_length.")


def _check_support(asked: dict[str, Any], run: Run, backend: Backend, device_type: str) -> None:
    recomputed = set(asked.get("recompute_modules", ()))
    if unknown := sorted(recomputed - _RECOMPUTABLE):
        raise UserError(f"megatron.recompute_modules holds {unknown[0]}; it takes {', '.join(sorted(_RECOMPUTABLE))}.")
    if asked.get("moe_grouped_gemm") is False:
        raise UserError("megatron.moe_grouped_gemm can't be false: the experts are always grouped. Remove it.")
    if asked.get("moe_shared_expert_overlap") and run.config.train.trainable.has_adapters:
        raise UserError(
            "megatron.moe_shared_expert_overlap would bypass the TP exchanges of LoRA's adapters. Remove it."
        )
    if asked.get("apply_rope_fusion") and rotates_rows_apart(run):
        raise UserError("megatron.apply_rope_fusion with images needs data.packing, or train.micro_batch_size: 1.")
    if backend == "torch":
        wanted = [key for key in _NEED_TRANSFORMER_ENGINE if asked.get(key)]
        if wanted := wanted + [
            f"recompute_modules: [{name}]" for name in ("layernorm", "moe_act") if name in recomputed
        ]:
            raise UserError(
                f"megatron.{wanted[0]} needs model.backend: transformer_engine, and this run's backend is torch. "
                f"Remove it, or on a GPU machine {INSTALL_GPU_EXTRA}."
            )
        if asked.get("gradient_accumulation_fusion") and not has_apex():
            raise UserError(f"megatron.gradient_accumulation_fusion on the torch backend needs apex: {INSTALL_APEX}.")
    flex = asked.get("moe_token_dispatcher_type") == "flex"
    if device_type == "cpu" and (
        wanted := [key for key in _NEED_A_GPU if asked.get(key)] + ["moe_token_dispatcher_type: flex"] * flex
    ):
        raise UserError(f"megatron.{wanted[0]} needs a GPU, and this process sees none. Remove it.")
    if flex and run.sizes.ep * run.sizes.etp == 1:
        raise UserError("megatron.moe_token_dispatcher_type: flex needs parallel.expert_model_parallel_size above 1.")
    if flex and not is_installed("deep_ep"):
        raise UserError(
            "megatron.moe_token_dispatcher_type: flex needs DeepEP, which is absent. "
            "Build it from its source (see docs/install.md), or use alltoall."
        )
    if asked.get("tp_comm_overlap"):
        raise UserError("megatron.tp_comm_overlap is not supported: the trainer sets up no buffers for it. Remove it.")


def _check_pipeline(config: TransformerConfig, run: Run) -> None:
    sizes, group = run.sizes, config.microbatch_group_size_per_vp_stage
    if run.placement.layout.vp_size == 1:
        if config.overlap_p2p_comm:
            raise UserError("megatron.overlap_p2p_comm needs an interleaved layout. Remove it.")
        return
    check_p2p(config)
    if config.overlap_p2p_comm and config.batch_p2p_comm:
        raise UserError("megatron.overlap_p2p_comm and megatron.batch_p2p_comm exclude each other. Remove one.")
    if not is_valid_group_size(group, sizes.microbatches, sizes.pp):
        raise UserError(
            f"megatron.microbatch_group_size_per_vp_stage {group} leaves a group of fewer than PP ({sizes.pp}) out of "
            f"{sizes.microbatches} micro-batches. Remove it, or use {choose_group_size(sizes.microbatches, sizes.pp)}."
        )
