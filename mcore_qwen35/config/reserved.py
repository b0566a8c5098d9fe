"""The fields of Megatron's configs that `megatron:`, `optimizer:` and `ddp:` may not set, each with the reason."""

from fnmatch import fnmatchcase

from mcore_qwen35.config.schema import ParallelSection, RunConfig
from mcore_qwen35.errors import UserError

_LAYOUT = "parallel.pipeline_model_parallel_layout"
_RIGHT_KEY = {
    **{key: f"parallel.{key}" for key in ParallelSection.model_fields},
    "virtual_pipeline_model_parallel_size": _LAYOUT,
    "num_layers_in_*_pipeline_stage": _LAYOUT,
    "account_for_*_in_pipeline_split": _LAYOUT,
    "mtp_standalone": _LAYOUT,
    "mtp_num_layers": "mtp.num_steps",
    "mtp_use_repeated_layer": "mtp.num_steps",
    "mtp_loss_scaling_factor": "mtp.loss_scaling_factor",
    "transformer_impl": "model.backend",
    **dict.fromkeys(("bf16", "fp16", "params_dtype", "pipeline_dtype"), "model.dtype"),
}
_ELSEWHERE = {
    "optimizer.learning_rate": "optimizer.lr",
    "megatron.use_distributed_optimizer": "optimizer.use_distributed_optimizer",
    "megatron.overlap_grad_reduce": "ddp.overlap_grad_reduce",
    "megatron.overlap_param_gather": "ddp.overlap_param_gather",
}

_CONTRADICTS = "would contradict the model, whose architecture comes from model.path alone"
_TRAINER = "is the trainer's to set: the losses and gradients depend on it"
_FP8_WEIGHTS = "is not supported: the master weights would not start from the loaded ones. FP8 compute works without it"

# Reasons, each with its space-separated patterns.
REFUSED = {
    "megatron": {
        _CONTRADICTS: """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
            normalization layernorm_epsilon layernorm_zero_centered_gamma add_bias_linear add_qkv_bias gated_linear_unit
            activation_func activation_func_*clamp* glu_linear_offset softmax_scale softmax_type rotary_interleaved
            window_* qk_layernorm qk_l2_norm qk_clip* attention_output_gate multi_latent_attention no_rope_freq
            attn_logit_softcapping apply_residual_connection_post_layernorm apply_query_key_layer_scaling mrope_section
            experimental_attention_variant* linear_attention_freq linear_conv_kernel_dim linear_*_head_dim
            linear_num_*_heads num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size
            moe_shared_expert_gate moe_router_topk* moe_router_num_groups moe_router_group_topk moe_router_pre_softmax
            moe_router_score_function moe_router_enable_expert_bias moe_apply_probs_on_input moe_latent_size
            moe_router_force_biased
            moe_shortcut_* moe_num_hash_layers moe_use_norm_before_up_proj *_glu_interleave_size is_hybrid_model
            heterogeneous_block_specs use_mup mup_* enable_mhc_connections mhc_* wide_residual
            dsa_* csa_* mamba_* gdp_*""",
        _TRAINER: """calculate_per_token_loss variable_seq_lengths perform_initialization use_cpu_initialization
            init_model_with_meta_device *init_method *_grads_func *_scale_func *_sync_func timers
            hetereogenous_dist_checkpoint enable_autocast autocast_dtype fp32_residual_connection mtp_*
            freeze_base_model_for_mtp mlp_chunks_for_training _*""",
        "would have no effect: the output projection and cross-entropy are always one fused kernel": """
            cross_entropy_* defer_embedding_wgrad_compute wgrad_deferral_limit fp8_output_proj""",
        "would have no effect: context parallelism always exchanges heads for tokens, all-to-all": """
            cp_comm_type hierarchical_context_parallel_sizes hybrid_context_parallel *dynamic_context_parallel*
            linear_cp_* attention_cp_layout""",
        "would have no effect in this trainer": """use_te_rng_tracker batch_invariant_* flash_decode *inference*
            moe_token_dropping""",
        _FP8_WEIGHTS: "fp8_param fp4_param",
        "is not supported: it needs a part of Megatron's GPTModel or attention that this trainer replaces": """
            overlap_moe_expert_parallel_comm delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad
            *cuda_graph* fine_grained_* offload_modules fused_single_qkv_rope log_max_attention_logit gdn_*
            num_microbatches_with_partial_activation_checkpoints sequence_packing_scheduler use_kitchen*
            use_transformer_engine_op_fuser moe_use_legacy_grouped_gemm moe_single_grouped_* moe_megakernel_*
            moe_paged_stash* *gtp_* *_num_weight_shards tensor_parallel_num_sequence_shards keep_mtp_in_bf16""",
    },
    "optimizer": {
        _TRAINER: "timers *loss_scale* hysteresis embedding_min_norm",
        _FP8_WEIGHTS: "reuse_grad_buf_for_mxfp8_param_ag",
        "is not supported: the optimizer is Adam": """muon_* adaptive_muon_* lion_* soap_* sgd_momentum
            use_layer_wise_distributed_optimizer layer_wise_param_layout optimizer_cuda_graph""",
        "is set by megatron.fp8_recipe": "fp8_recipe",
        "is set by ddp.grad_reduce_in_fp32": "main_grads_dtype",
    },
    "ddp": {
        _FP8_WEIGHTS: "fp8_param_gather fp4_param_gather reuse_grad_buf_for_mxfp8_param_ag",
        "is not supported: weights are sharded by TP, EP and PP, not by FSDP": "*fsdp* *sharding_strategy",
        _TRAINER: "delay_wgrad_compute _*",
    },
}


def passthrough(config: RunConfig) -> dict[str, dict[str, object]]:
    """The keys that go to Megatron's configs as they are, by section."""
    return {"megatron": config.megatron, "optimizer": config.optimizer.model_extra or {}, "ddp": config.ddp}


def check_reserved(config: RunConfig) -> None:
    for section, values in passthrough(config).items():
        for key in values:
            if right_key := _ELSEWHERE.get(f"{section}.{key}"):
                raise UserError(f"Unknown key {section}.{key}. Did you mean {right_key}?")
            for pattern, right_key in _RIGHT_KEY.items():
                if fnmatchcase(key, pattern):
                    raise UserError(f"{section}.{key} is set by {right_key}. Use that key instead.")
            for reason, patterns in REFUSED[section].items():
                if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                    raise UserError(f"{section}.{key} {reason}. Remove it.")
