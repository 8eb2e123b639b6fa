"""Other tools' keys that do not change what is learned, and why an import can do without each."""

from orchestrator.specs.peers.option import LLAMA_FACTORY, NotNeeded

NOT_NEEDED = (
    NotNeeded(
        "gradient_checkpointing gradient_checkpointing_kwargs disable_gradient_checkpointing "
        "use_reentrant_gc activation_checkpointing activation_checkpointing_kwargs selective_checkpointing "
        "use_unsloth_gc",
        "As many layers are checkpointed as memory calls for",
        "compute.activation_checkpointing",
    ),
    NotNeeded(
        "eval_batch_size per_device_eval_batch_size auto_find_batch_size eval_accumulation_steps "
        "precompute_ref_batch_size",
        "Micro-batches are sized to fit the device",
        "compute.micro_batch_tokens",
    ),
    NotNeeded(
        "pad_to_sequence_len pad_to_multiple_of padding_free dpo_padding_free batch_flattening "
        "eval_packing eval_sample_packing sample_packing_* multipack_real_batches max_packed_sequence_len "
        "total_num_tokens pretrain_multipack_* streaming_multipack_buffer_size",
        "Examples are always packed without padding where the model allows it",
        "compute.packing",
    ),
    NotNeeded(
        "deepspeed deepcompile fsdp fsdp_* ddp ddp_* dp_shard_size dp_replicate_size tensor_parallel_size "
        "context_parallel_size sequence_parallel_degree expert_parallel_* heads_k_stride ring_attn_func "
        "parallelism_config accelerator_config average_tokens_across_devices qlora_sharded_model_loading "
        "use_mca use_megatron_bridge *_model_parallel_size sequence_parallel use_distributed_optimizer "
        "overlap_* recompute_granularity moe_token_dispatcher_type",
        "DDP or ZeRO is chosen by the model's size",
        "compute.strategy",
    ),
    NotNeeded(
        "use_ray ray_* resources_per_worker placement_strategy world_size local_rank master_addr master_port",
        "Workers are started on the GPUs that there are",
        "compute.workers",
    ),
    NotNeeded(
        "device device_map use_cpu no_cuda max_memory gpu_memory_limit low_cpu_mem_usage lora_on_cpu "
        "experimental_skip_move_to_device quantization_device_map offload_folder use_kt kt_cpu_activation "
        "kt_config kt_weight_path kt_non_expert_weight_path",
        "The model is placed on the devices that there are",
        "compute.device",
    ),
    NotNeeded(
        "activation_offloading layer_offloading torch_empty_cache_steps gc_steps gc_collect_steps tiled_mlp* "
        "use_cache use_kv_cache precompute_ref_log_probs",
        "Memory is planned for the device",
    ),
    NotNeeded(
        "attn_implementation flash_attention flash_attn flash_attn_* flash_optimum sdp_attention "
        "sdpa_varlen xformers_attention flex_attention flex_attn_* eager_attention sage_attention "
        "large_head_attention gemma4_hybrid_attn_impl fused_attn_kernel liger_* use_liger* "
        "enable_liger_kernel dpo_use_liger_kernel cut_cross_entropy chunked_cross_entropy* lora_*_kernel "
        "use_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation "
        "dsv4_fp4_grouped_mode moe_grouped_gemm *_fusion use_unsloth torch_compile torch_compile_* tf32 "
        "plugins",
        "Kernels are chosen for the model and the device",
    ),
    NotNeeded(
        "upcast_layernorm upcast_lmhead_output embeddings_skip_upcast peft_autocast_adapter_dtype fp32_norms "
        "bf16_full_eval fp16_full_eval cast_lm_head_to_fp32 double_quantization use_bnb_nested_quant "
        "bnb_4bit_use_double_quant bnb_4bit_quant_storage bnb_4bit_compute_dtype",
        "It changes only rounding. Trainable weights are always kept in fp32",
    ),
    NotNeeded(
        "model_type type_of_model tokenizer_type tokenizer_use_fast use_fast_tokenizer tokenizer_legacy "
        "cls_model_config is_*_derived_model lora_fan_in_fan_out base_model_ignore_patterns torch_dtype "
        "model_quantization_config model_quantization_config_kwargs",
        "It is read from the checkpoint",
    ),
    NotNeeded(
        "resize_vocab resize_token_embeddings_to_32x mean_resizing_embeddings",
        "Embeddings grow for the tokens that are added",
        "model.special_tokens",
    ),
    NotNeeded("pad_token ignore_pad_token_for_loss", "Padding is never attended to or trained"),
    NotNeeded("dataloader_drop_last", "An epoch's last batch is kept, so that no row is lost"),
    NotNeeded(
        "eot_tokens eos_token", "The token that ends a turn is found from the template, and is trained"
    ),
    NotNeeded(
        "dataset_prepared_path skip_prepare_dataset dataset_processes dataset_num_proc "
        "dataset_keep_in_memory preprocessing_num_workers preprocessing_batch_size overwrite_cache "
        "cache_dir tokenized_path data_shared_file_system push_dataset_to_hub num_dataset_shards_to_save "
        "streaming dataset_streaming buffer_size dataloader_* remove_unused_columns label_names "
        "datasets.ds_type datasets.trust_remote_code dataset_info.ms_hub_url dataset_info.om_hub_url",
        "Data files are downloaded whole, tokenized in parallel and cached",
    ),
    NotNeeded(
        "shuffle_merged_datasets shuffle_before_merging_datasets shuffle_dataset group_by_length "
        "length_column_name",
        "Each epoch takes the rows in a seeded random order",
        "data.shuffle",
    ),
    NotNeeded(
        "datasets.field_thinking datasets.template_thinking_key datasets.split_thinking",
        "Reasoning is found under its usual keys or in think tags, and trained in the template's form",
    ),
    NotNeeded(
        "output_dir overwrite_output_dir logging_dir",
        "Each run gets a folder of its own, and nothing is overwritten",
        "output",
    ),
    NotNeeded(
        "run_name wandb_name wandb_run_id mlflow_run_name", "Runs are named after the spec's file", "name"
    ),
    NotNeeded(
        "auto_resume_from_checkpoints save_only_model save_safetensors save_first_step save_on_each_node "
        "dynamic_checkpoint enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint "
        "full_determinism tokenizer_save_jinja_files",
        "Checkpoints are whole, and the same command resumes a run exactly",
    ),
    NotNeeded(
        "logging_steps logging_strategy logging_first_step logging_nan_inf_filter log_level "
        "log_level_replica log_on_each_node disable_tqdm plot_loss include_*tokens* include_tkps "
        "skip_memory_metrics use_mlflow hf_mlflow_log_artifacts print_param_status debug profiler_* "
        "enable_torch_profiler",
        "Every step is logged, to the run's folder and to MLflow",
    ),
    NotNeeded(
        "wandb_mode wandb_watch wandb_log_model use_comet comet_* use_swanlab swanlab_* use_trackio "
        "trackio_* project use_otel_metrics otel_* gradio_*",
        "It is for a tracker. MLflow, TensorBoard and W&B are the ones here, and W&B reads its own variables",
        "tracking.report_to",
    ),
    NotNeeded(
        "do_train do_eval eval_on_start eval_delay eval_on_each_dataset prediction_loss_only strict "
        "loss_watchdog_threshold loss_watchdog_patience",
        "A run trains, scores its held-out rows from the start, and stops a trial that diverges",
    ),
    NotNeeded(
        "do_predict predict_with_generate compute_accuracy do_causal_lm_eval eval_causal_lm_metrics "
        "eval_table_size eval_max_new_tokens eval_num_beams do_bench_eval bench_* lm_eval_* generate_samples "
        "num_generation_samples log_completions num_completions_to_print log_unique_prompts",
        "It only reports. A run shows sample completions, and scores them by the metrics that you list",
        "eval.metrics",
    ),
    NotNeeded(
        "metric_for_best_model greater_is_better", "The task's own held-out score is used", "sweep.metric"
    ),
    NotNeeded(
        "hub_token hf_hub_token ms_hub_token om_hub_token hf_use_auth_token use_auth_token "
        "hf_token *api_key *_secret *password env",
        "Tokens and variables come from the environment, as HF_TOKEN does, and are never copied",
    ),
    NotNeeded("hub_strategy hub_always_push", "The result is pushed once, when the run finishes"),
    NotNeeded(
        "merge_lora merge_method export_* infer_backend infer_dtype",
        "It is for after training: see `orchestrator export` and `serve`",
    ),
    NotNeeded(
        "do_sample temperature top_p top_k num_beams max_length max_new_tokens repetition_penalty "
        "length_penalty skip_special_tokens",
        "It is for generation after training",
        "eval.generation.max_new_tokens",
        only=LLAMA_FACTORY,
    ),
    NotNeeded(
        "use_vllm vllm vllm_* ds3_gather_for_generation cache_implementation use_transformers_*",
        "Rollouts are sampled by the model that is being trained",
    ),
    NotNeeded("epsilon epsilon_high", "Each rollout is used for one update, so nothing is clipped"),
    NotNeeded("max_prompt_length max_prompt_len", "One limit holds for a whole row", "data.max_length"),
    NotNeeded(
        "video_* audio_sampling_rate use_audio_in_video", "It is for video or audio, whose rows are refused"
    ),
    NotNeeded(
        "galore_* qgalore_* apollo_* badam_* dion_* oft_* pissa_iter pissa_convert loraplus_lr_embedding "
        "eaft_* asft_alpha relora_* lisa_step_interval lisa_layers_attribute freeze_trainable_* "
        "freeze_extra_modules fp8_* gptq_* kto_* ppo_* simpo_gamma orpo_alpha cpo_alpha "
        "ref_model_mixup_alpha ref_model_sync_steps torchdistx_path num_labels center_rewards_coefficient "
        "init_special_tokens image_resize_algorithm",
        "It only tunes a method that another key turns on",
    ),
)
