"""The policy for each model argument stored in a Megatron-LM checkpoint.

Every field of megatron-core's `TransformerConfig`, and every argument in Megatron-LM's "network
size" group, is implemented, rejected or inert. A test checks this against the installed release.
"""

from collections.abc import Mapping
from typing import Any, Literal

from megatron_ext.base.flags import format_flag_name

# Arguments that are copied to the `ModelConfig` field of the same name.
COPIED_ARGUMENTS = (
    "num_attention_heads",
    "kv_channels",
    "max_position_embeddings",
    "normalization",
    "norm_epsilon",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
)
# Arguments that the loader translates, or infers from the weight shapes.
_TRANSLATED_ARGUMENTS = """
    num_layers encoder_num_layers hidden_size ffn_hidden_size layernorm_epsilon bert_binary_head
    activation_func bias_activation_fusion bias_gelu_fusion openai_gelu
    position_embedding_type use_rotary_position_embeddings add_position_embedding
    tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    make_vocab_size_divisible_by
"""

# Arguments that can change the outputs, each with the only value that is supported.
REJECTED_ARGUMENTS: dict[str, Any] = {
    # MLP
    "swiglu": False,
    "squared_relu": False,
    "quick_geglu": False,
    "gated_linear_unit": False,
    "activation_func_tanh_clamp_scale": None,
    "use_te_activation_func": False,  # These two select another implementation of GELU.
    "use_transformer_engine_op_fuser": False,
    "add_bias_linear": True,
    "num_experts": None,
    "num_moe_experts": None,
    # Attention
    "group_query_attention": False,
    "multi_latent_attention": False,
    "experimental_attention_variant": None,
    "window_size": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "attention_output_gate": False,
    "qk_layernorm": False,
    "qk_l2_norm": False,
    # Rotary positions
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "rotary_seq_len_interpolation_factor": None,
    "no_rope_freq": None,
    "mrope_section": None,
    # Norms and residual connections
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "enable_mhc_connections": False,
    "wide_residual": None,
    "wide_residual_num_streams": None,
    # The model's structure
    "untie_embeddings_and_output_weights": False,
    "use_mup": False,
    "mtp_num_layers": None,
    "is_hybrid_model": False,
    "hybrid_layer_pattern": None,
    "hybrid_override_pattern": None,
    "heterogeneous_block_specs": False,
    "heterogeneous_layers_config_path": None,
    "yaml_cfg": None,  # The architecture is then in a file that the checkpoint does not include.
    "spec": None,  # Except for `_BUILTIN_SPECS`.
}
# Megatron-LM flag names that differ from the argument name.
_FLAG_NAMES = {"add_bias_linear": "--disable-bias-linear"}
_BUILTIN_SPECS = ("local", "megatron.core.models.bert.bert_layer_specs")

# Options of features that a rejected argument enables, or of Megatron-LM's other models.
_INERT_PREFIXES = (
    *("moe_", "expert_", "mtp_", "mup_", "mhc_", "wide_residual_", "yarn_"),
    *("dsa_", "csa_", "gdn_", "gdp_", "mamba_"),
)
# Arguments that do not change the outputs of a loaded BERT beyond rounding, by reason.
_INERT_ARGUMENTS = {
    "applies only together with a rejected argument": """
        num_query_groups add_qkv_bias glu_linear_offset activation_func_clamp_value
        activation_func_tanh_clamp_scale_linear use_fused_weighted_squared_relu
        window_attn_skip_freq hash_moe_vocab_size high_priority_a2a_comm_stream
        use_grouped_gemm_for_shared_expert overlap_moe_expert_parallel_comm
        overlap_dispatch_backward_with_experts_wgrad ep_overlap_early_attn_memory_release
        freeze_base_model_for_mtp keep_mtp_in_bf16 use_fused_mhc use_mamba_mem_eff_path
        residual_stream_recompute_num_layers hetereogenous_dist_checkpoint rmsnorm_impl
        experimental_attention_variant_loss_scale_func linear_attention_freq
        linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
        linear_num_value_heads linear_cp_mode linear_cp_layout
    """,
    "is not read by Megatron-LM's BERT": """
        rotary_base use_rope_scaling rope_scaling_factor decoder_num_layers
        relative_attention_num_buckets relative_attention_max_distance
    """,
    "affects only initialization or training": """
        perform_initialization use_cpu_initialization init_model_with_meta_device init_method
        output_layer_init_method embedding_init_method embedding_init_method_std qk_clip
        qk_clip_alpha qk_clip_threshold calculate_per_token_loss finalize_model_grads_func
        grad_scale_func no_sync_func grad_sync_func param_sync_func use_te_rng_tracker
        max_seq_length_per_sample sequence_packing_scheduler pad_packed_seq_alignment
        variable_seq_lengths
    """,
    "selects a precision": """
        fp16 bf16 params_dtype pipeline_dtype enable_autocast autocast_dtype
        fp32_residual_connection attention_softmax_in_fp32 apply_query_key_layer_scaling
        disable_bf16_reduced_precision_matmul fp8 fp8_recipe fp8_recipe_attrs fp8_param
        fp8_quantizer_factory fp8_margin fp8_interval fp8_amax_history_len fp8_amax_compute_algo
        fp8_wgrad fp8_output_proj fp8_dot_product_attention fp8_multi_head_attention
        activation_func_fp8_input_store cross_entropy_mxfp8_grad tp_only_amax_red
        first_last_layers_bf16 num_layers_at_start_in_bf16 num_layers_at_end_in_bf16 fp4 fp4_recipe
        fp4_recipe_attrs fp4_param fp4_quantizer_factory quant_recipe use_kitchen
        use_kitchen_attention kitchen_attention_backend
    """,
    "selects a kernel": """
        transformer_impl attention_backend flash_attention_version deterministic_mode onnx_safe
        masked_softmax_fusion bias_dropout_fusion apply_rope_fusion fused_single_qkv_rope
        fused_residual_rmsnorm persist_layer_norm memory_efficient_layer_norm
        gradient_accumulation_fusion cross_entropy_loss_fusion cross_entropy_fusion_impl
        use_grouped_gemm_for_dense_mlp disable_parameter_transpose_cache batch_invariant_mode
        batch_invariant_backend batch_invariant_collective batch_invariant_peer_tp_size
        enable_cuda_graph external_cuda_graph cuda_graph_impl cuda_graph_modules cuda_graph_scope
        cuda_graph_use_single_mempool cuda_graph_retain_backward_graph cuda_graph_warmup_steps
        cuda_graph_pair_hybrid_layers cuda_graph_thd_max_packed_sequences
    """,
    "configures parallelism or communication": """
        sequence_parallel tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards
        gtp_weight_remat_size gtp_remat_nccl_ub gtp_expert_remat_nccl_ub gtp_remat_opt_in_modules
        context_parallel_size hierarchical_context_parallel_sizes max_seqlen_per_dp_cp_rank
        dynamic_context_parallel min_dynamic_context_parallel_size cp_comm_type attention_cp_layout
        pipeline_model_parallel_comm_backend pipeline_model_parallel_layout
        num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
        microbatch_group_size_per_vp_stage overlap_p2p_comm overlap_p2p_comm_warmup_flush
        batch_p2p_comm batch_p2p_sync use_ring_exchange_p2p tp_comm_overlap tp_comm_bulk_wgrad
        tp_comm_bulk_dgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad
        tp_comm_split_ag tp_comm_atomic_ag tp_comm_split_rs tp_comm_atomic_rs
        tp_comm_overlap_disable_qkv tp_comm_overlap_disable_fc1 tp_comm_bootstrap_backend
        delay_wgrad_compute defer_embedding_wgrad_compute wgrad_deferral_limit symmetric_ar_type
    """,
    "trades memory for time": """
        recompute_granularity recompute_method recompute_num_layers recompute_modules
        distribute_saved_activations num_microbatches_with_partial_activation_checkpoints
        deallocate_pipeline_outputs clone_scatter_output_in_embedding mlp_chunks_for_training
        cpu_offloading cpu_offloading_num_layers _cpu_offloading_context cpu_offloading_activations
        cpu_offloading_weights cpu_offloading_double_buffering
        cpu_offloading_retain_pinned_cpu_buffers fine_grained_activation_offloading offload_modules
        min_offloaded_tensor_size delay_offload_until_cuda_graph activation_offload_fraction
        delta_offload_bytes_across_pp_ranks fine_grained_offloading_max_inflight_offloads
        fine_grained_offloading_buffer_size_gib
    """,
    "configures Megatron-LM's text generation": """
        flash_decode mlp_chunks_for_prefill nccl_all_reduce_for_prefill inference_rng_tracker
        use_inference_optimized_layers inference_sampling_seed inference_cuda_graph_scope
        inference_fuse_tp_communication inference_disable_triton_nvls_kernels
        inference_grouped_gemm_backend inference_flashinfer_mxfp8_token_capacity
        inference_moe_disable_fused_quant_kernels inference_moe_router_backend
        inference_moe_nvfp4_recipe inference_moe_token_dispatcher_type
    """,
    "configures logging": """
        timers barrier_with_L1_time log_max_attention_logit config_logger_dir test_mode
    """,
}


def classify_argument(name: str) -> Literal["implemented", "rejected", "inert"] | None:
    """Return the policy of the stored argument `name`, or None if it is not classified."""
    if name in COPIED_ARGUMENTS or name in _TRANSLATED_ARGUMENTS.split():
        return "implemented"
    if name in REJECTED_ARGUMENTS:
        return "rejected"
    is_listed = any(name in names.split() for names in _INERT_ARGUMENTS.values())
    return "inert" if is_listed or name.startswith(_INERT_PREFIXES) else None


def list_unsupported_flags(args: Mapping[str, Any]) -> list[str]:
    """Return each rejected argument that `args` sets, as it is written on a command line."""
    flags = []
    for name, supported_value in REJECTED_ARGUMENTS.items():
        value = args.get(name, supported_value)
        # Releases differ in whether a disabled feature is None, False or 0.
        if value == supported_value or not (value or supported_value):
            continue
        if name == "spec" and value[0] in _BUILTIN_SPECS:
            continue
        flag = _FLAG_NAMES.get(name, format_flag_name(name))
        flags.append(flag if isinstance(value, bool) else f"{flag} {value}")
    return flags
