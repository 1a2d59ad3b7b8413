# GRPO on Qwen3-235B-A22B, on 128 H100s. Check a change with: hybrid3d plan qwen3-235b-a22b.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 512 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true
  # Qwen3 thinks by default, for thousands of tokens. To train that, set this to true and raise
  # max_response_length to 8192 or more.
  apply_chat_template_kwargs: {enable_thinking: false}

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-235B-A22B
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 256 # prompts per update
    ppo_max_token_len_per_gpu: 16384 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
    # router_replay: {mode: R3} # steadier; `hybrid3d plan` shows its host memory
    megatron:
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 8
      override_transformer_config:
        account_for_embedding_in_pipeline_split: true
        account_for_loss_in_pipeline_split: true
      expert_model_parallel_size: 16
      expert_tensor_parallel_size: 1
      optimizer_offload: true # leaves its memory to the KV cache
  ref:
    megatron: {param_offload: true}
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 4
    data_parallel_size: 4 # replicas that attend alone, and share out the experts
    expert_parallel_size: 16
    gpu_memory_utilization: 0.85 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 16
  n_gpus_per_node: 8
  experiment_name: qwen3-235b-a22b
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
