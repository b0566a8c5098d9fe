"""The fields of Megatron's configs that can't be set for this model, or not on every backend, or do nothing."""

from fnmatch import fnmatchcase

_CONTRADICTS = "would contradict the model, whose architecture comes from its own config alone"
_TRAINER = "is the trainer's to set: the losses and gradients depend on it"
_NARROW_WEIGHTS = "is not supported: weights can be kept in 8 bits, with the tensorwise or blockwise recipe"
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
        "would have no effect: the trainer itself chooses how context parallelism exchanges tokens": """
            cp_comm_type hierarchical_context_parallel_sizes hybrid_context_parallel *dynamic_context_parallel*
            linear_cp_* attention_cp_layout""",
        "would have no effect in this trainer": """use_te_rng_tracker batch_invariant_* flash_decode *inference*
            moe_token_dropping""",
        _NARROW_WEIGHTS: "fp4_param",
        "is not supported: it needs a part of Megatron's GPTModel or attention that this trainer replaces": """
            overlap_dispatch_backward_with_experts_wgrad
            *_cuda_graph* cuda_graph_[!imw]* fused_single_qkv_rope log_max_attention_logit gdn_*
            num_microbatches_with_partial_activation_checkpoints sequence_packing_scheduler use_kitchen*
            use_transformer_engine_op_fuser moe_use_legacy_grouped_gemm moe_single_grouped_* moe_megakernel_*
            moe_paged_stash* *gtp_* *_num_weight_shards tensor_parallel_num_sequence_shards keep_mtp_in_bf16""",
    },
    "optimizer": {
        _TRAINER: "timers *loss_scale* hysteresis embedding_min_norm",
        _NARROW_WEIGHTS: "reuse_grad_buf_for_mxfp8_param_ag",
        "is not supported: the optimizer is Adam, or Muon with Adam": """muon_scalar_optimizer adaptive_muon_* lion_*
            soap_* sgd_momentum optimizer_cuda_graph""",
        "is not supported: each data-parallel rank keeps all of Muon's state": """
            use_layer_wise_distributed_optimizer layer_wise_param_layout""",
        "is set by megatron.fp8_recipe": "fp8_recipe",
        "is set by ddp.grad_reduce_in_fp32": "main_grads_dtype",
    },
    "ddp": {
        _NARROW_WEIGHTS: "fp4_param_gather reuse_grad_buf_for_mxfp8_param_ag",
        "is not supported: weights are sharded by TP, EP and PP, not by FSDP": "*fsdp* *sharding_strategy",
        "is set by megatron.delay_wgrad_compute": "delay_wgrad_compute",
        _TRAINER: "_*",
    },
}
# These are harmless, and turn up in configs that were written for other models. A run warns that they do nothing.
UNREAD = {
    "megatron": {
        "belongs to a kind of layer that this model doesn't have": """use_mamba_* use_fused_mhc residual_stream_*
            hash_moe_* use_fused_weighted_squared_relu moe_router_bias_update_rate moe_router_quantile_* moe_router_qb_*
            kitchen_*""",
        "configures a module of Megatron's that this trainer doesn't build": """rmsnorm_impl persist_layer_norm
            use_grouped_gemm_for_dense_mlp memory_efficient_layer_norm masked_softmax_fusion attention_softmax_in_fp32
            max_seqlen_per_dp_cp_rank pad_packed_seq_alignment""",
        "is for Megatron's own inference": "*_for_prefill",
        "is for Megatron's own timers and tests": "barrier_with_L1_time test_mode",
        "is no longer read by Megatron": "moe_extended_tp async_tensor_model_parallel_allreduce",
    },
    "optimizer": {
        "belongs to a kind of layer that this model doesn't have": "dsa_* muon_split_mla_qkv",
        "is for Megatron's own timers and tests": "barrier_with_L1_time",
    },
    "ddp": {
        "is for FSDP": """gradient_reduce_div_fusion suggested_communication_unit_size keep_fp8_transpose_cache
            preserve_fp32_weights overlap_outer_communication""",
        "is carried out by Megatron-LM's own script, and not by Megatron-Core": """num_buckets gtp_*
            expert_num_distributed_optimizer_instances""",
    },
}
# Settings that only Transformer Engine's modules or kernels carry out.
NEED_TRANSFORMER_ENGINE = (
    "fp8",
    "fp4",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "cpu_offloading",
    "apply_rope_fusion",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_use_grouped_tensor",
    "moe_expert_rank_capacity_factor",
    "use_te_activation_func",
    "use_grouped_gemm_for_shared_expert",
    "symmetric_ar_type",
    "attention_backend",
    "delay_wgrad_compute",
    "tp_comm_overlap",
    "cuda_graph_impl",
    "fine_grained_activation_offloading",
)
RECOMPUTED_ONLY_BY_TE = ("layernorm", "moe_act")
DEEP_EP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # the sizes of group that it is configured for


def why_refused(section: str, field: str) -> str | None:
    """Returns the words that follow the field's name in a refusal, or None if it may be set."""
    return _reason(REFUSED[section], field)


def why_unread(section: str, field: str) -> str | None:
    """Returns the words that follow the field's name in a warning that it does nothing, or None if it is read."""
    return _reason(UNREAD[section], field)


def _reason(patterns_by_reason: dict[str, str], field: str) -> str | None:
    for reason, patterns in patterns_by_reason.items():
        if any(fnmatchcase(field, pattern) for pattern in patterns.split()):
            return reason
    return None
