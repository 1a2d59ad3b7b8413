# GRPO on Qwen3.5-2B, on 1 H100. Check a change with: hybrid3d plan qwen3.5-2b.yaml
# It needs the extra hybrid3d[fla]; see docs/models.md.
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true
  apply_chat_template_kwargs: {enable_thinking: false}

actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-2B
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    ppo_max_token_len_per_gpu: 6144 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 1

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 1
  n_gpus_per_node: 1
  experiment_name: qwen3.5-2b
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
