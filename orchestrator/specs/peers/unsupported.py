"""Other tools' keys that change what is learned in a way that a spec cannot."""

from orchestrator.specs.peers.option import Unsupported

UNSUPPORTED = (
    Unsupported("neftune_noise_alpha noisy_embedding_alpha", "noise on the embeddings"),
    Unsupported(
        "loraplus_lr_ratio embedding_lr embedding_lr_scale lr_groups", "second learning rate for some weights"
    ),
    Unsupported(
        "use_galore use_apollo use_badam use_adam_mini use_muon optim_args optim_target_modules adam_beta3 "
        "adam_epsilon=1e-8 adam_eps=1e-8 adam_epsilon2",
        "optimizer but AdamW with an epsilon of 1e-8",
    ),
    Unsupported(
        "lr_scheduler_kwargs lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor eta_min "
        "jagged_restart_*",
        "such shape of schedule",
        "`train.stable_steps` and `train.decay_steps` shape ours",
    ),
    Unsupported(
        "early_stopping_patience early_stopping_steps",
        "patience for early stopping",
        "`train.epochs: auto` stops when the held-out score does",
    ),
    Unsupported(
        "resume_from_checkpoint=true|false",
        "resuming from another tool's checkpoint",
        "`model.adapter` starts from its adapter",
    ),
    Unsupported(
        "pissa_init peft peft_init_lora_weights=true init_lora_weights=true relora relora_steps "
        "lora_rank_pattern lora_alpha_pattern rank_pattern alpha_pattern peft_layer_replication "
        "peft_trainable_token_indices peft_ensure_weight_tying bias=none lora_task_type=CAUSAL_LM "
        "task_type=CAUSAL_LM kt_use_lora_experts",
        "such kind of adapter",
        "`lora.variant` has LoRA, rsLoRA and DoRA",
    ),
    Unsupported(
        "create_new_adapter adapter_folder",
        "stacking of adapters",
        "Merge the first with `orchestrator export --merge`, and name that model",
    ),
    Unsupported(
        "unfrozen_parameters peft_layers_to_transform peft_layers_pattern layers_to_transform lisa_n_layers "
        "use_llama_pro",
        "choice of layers by number or pattern",
        "`lora.targets` and `lora.modules_to_save` take names",
    ),
    Unsupported(
        "gptq qat fp8 use_onebitllms nvfp4_merge_aware llmcompressor",
        "training in that number format",
        "`model.quantization` has `nf4` and `int8`",
    ),
    Unsupported(
        "rope_scaling shift_attn s2_attention mixture_of_depths scaling_softmax use_pose model_config "
        "overrides_of_model_config overrides_of_model_kwargs model_kwargs "
        "llama4_linearized_experts",
        "change to a model as it loads",
        "Save the changed model to a folder, and name that",
    ),
    Unsupported(
        "train_from_scratch reinit_weights", "resetting of a model", "`model.init` starts from random weights"
    ),
    Unsupported(
        "added_tokens_overrides fix_untrained_tokens shrink_embeddings split_special_tokens "
        "new_special_tokens_config tokenizer_use_mistral_common",
        "such change to the tokenizer",
        "transformers' is used, with `model.special_tokens`",
    ),
    Unsupported("moe_aux_loss_coef router_aux_loss_coef", "router loss"),
    Unsupported(
        "use_dft_loss use_asft_loss use_eaft_loss use_eaft diffusion ebft kd_* trainer_cls",
        "such loss",
        "`objective` has label smoothing, a focal loss and token weights",
    ),
    Unsupported(
        "pref_loss=sigmoid dpo_loss_type=sigmoid loss_type=nll|chunked_nll|sigmoid|dapo loss_weights "
        "dpo_loss_weights pref_ftx pref_bco_weight dpo_label_smoothing label_smoothing ld_alpha rpo_alpha "
        "use_weighting dpo_use_weighting dpo_norm_loss f_divergence_type=reverse_kl",
        "loss but the likelihood, DPO's sigmoid and GRPO's mean over a step's tokens",
    ),
    Unsupported(
        "ref_model ref_model_adapters ref_model_quantization_bit sync_ref_model",
        "reference but the starting model",
    ),
    Unsupported(
        "reward_model reward_model_* process_reward_model",
        "reward model",
        "`objective.rewards` takes functions",
    ),
    Unsupported(
        "top_p=1 top_k=0|-1 min_p repetition_penalty=1 generation_kwargs rollout_func",
        "sampling of rollouts but by temperature",
    ),
    Unsupported(
        "num_iterations=1 steps_per_generation generation_batch_size scale_rewards=group|true delta "
        "entropy_coef importance_sampling_level=token mask_truncated_completions top_entropy_quantile=1 "
        "multi_objective_aggregation=sum_then_normalize",
        "such variant of GRPO",
    ),
    Unsupported(
        "dataset_exact_deduplication min_sample_len dataset_shard_num dataset_shard_idx dataset_kwargs "
        "datasets.shards datasets.shards_idx datasets.skip datasets.drop_system_message "
        "datasets.input_transform dataset_info.script_url",
        "such step in reading data",
        "Save the rows as they should be trained on",
    ),
    Unsupported(
        "datasets.train_on_eos=turn datasets.train_on_eot=turn datasets.message_field_training "
        "datasets.message_field_training_detail role_boundaries",
        "such mask",
        'A reply is trained through its stop token, unless it has "weight": 0',
    ),
    Unsupported("truncation_mode=keep_start", "truncation from the left"),
    Unsupported(
        "tool_format preserve_thinking default_system_message",
        "editing of a chat template",
        "`model.chat_template` takes a file, and `data.system` a system prompt",
    ),
    Unsupported(
        "image_size image_min_pixels=1024 image_do_pan_and_scan crop_to_patches processor_kwargs media_dir",
        "such handling of images",
        "Their paths start from the data file, and `vision.max_pixels` limits their size",
    ),
    Unsupported("hub_revision", "pushing to a branch"),
    Unsupported(
        "grace_period reduction_factor max_t",
        "key for a scheduler's settings",
        "In Python, `run` takes Tune's own scheduler",
    ),
)
