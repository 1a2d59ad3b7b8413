# GRPO on Qwen2.5-72B-Instruct, on 64 H100s. Check a change with: hybrid3d plan qwen2.5-72b.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 512 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-72B-Instruct
  actor:
    ppo_mini_batch_size: 256 # prompts per update
    ppo_max_token_len_per_gpu: 4096 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
    megatron:
      tensor_model_parallel_size: 8
      pipeline_model_parallel_size: 4
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 8
    gpu_memory_utilization: 0.85 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 8
  n_gpus_per_node: 8
  experiment_name: qwen2.5-72b
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
