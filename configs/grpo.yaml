# GRPO on GSM8K: each response is compared with the others to the same prompt.
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-0.5B-Instruct
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    optim: {lr: 1e-6}
    use_kl_loss: true
    kl_loss_coef: 0.001
  rollout:
    n: 8 # responses per prompt

algorithm:
  adv_estimator: grpo # or rloo, reinforce_plus_plus_baseline, remax

trainer:
  experiment_name: grpo
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
