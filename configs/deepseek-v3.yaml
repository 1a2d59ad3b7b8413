# GRPO on DeepSeek-V3, on 512 H100s. Check a change with: hybrid3d plan deepseek-v3.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 512 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: deepseek-ai/DeepSeek-V3
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 256 # prompts per update
    ppo_max_token_len_per_gpu: 16384 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
    # router_replay: {mode: R3} # steadier; `hybrid3d plan` shows its host memory
    megatron:
      tensor_model_parallel_size: 4
      pipeline_model_parallel_size: 16
      expert_model_parallel_size: 32
      expert_tensor_parallel_size: 1
      optimizer_offload: true # leaves its memory to the KV cache
  ref:
    megatron: {param_offload: true}
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 4
    data_parallel_size: 16 # replicas that attend alone, and share out the experts
    expert_parallel_size: 64
    max_num_batched_tokens: 1024 # Each rank's experts get this many from every replica.
    gpu_memory_utilization: 0.85 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 64
  n_gpus_per_node: 8
  experiment_name: deepseek-v3
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
