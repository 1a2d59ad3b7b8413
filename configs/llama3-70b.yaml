# GRPO on Meta-Llama-3-70B-Instruct, on 32 H100s. Check a change with: hybrid3d plan llama3-70b.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: meta-llama/Meta-Llama-3-70B-Instruct
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    ppo_max_token_len_per_gpu: 16384 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
    megatron:
      tensor_model_parallel_size: 8
      pipeline_model_parallel_size: 4
      optimizer_offload: true # leaves its memory to the KV cache
  ref:
    megatron: {param_offload: true}
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 4
    gpu_memory_utilization: 0.85 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 4
  n_gpus_per_node: 8
  experiment_name: llama3-70b
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
