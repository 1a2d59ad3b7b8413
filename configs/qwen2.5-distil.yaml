# Distils Qwen2.5-7B into 1.5B, on 1 H100. Check a change with: hybrid3d plan qwen2.5-distil.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    ppo_max_token_len_per_gpu: 8192 # lower it if memory runs out
    optim: {lr: 1e-6}
  rollout:
    n: 2 # responses per prompt
    tensor_model_parallel_size: 1

distillation:
  enabled: true
  teacher_models:
    teacher_model: {model_path: Qwen/Qwen2.5-7B-Instruct}
  distillation_loss: {loss_mode: k1, use_policy_gradient: true, use_task_rewards: false}

trainer:
  nnodes: 1
  n_gpus_per_node: 1
  experiment_name: qwen2.5-distil
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
