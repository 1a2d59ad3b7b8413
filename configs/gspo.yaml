# GSPO on GSM8K: GRPO with one importance ratio per response, and so much tighter clipping.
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
    policy_loss: {loss_mode: gspo}
    clip_ratio_low: 3e-4
    clip_ratio_high: 4e-4
  rollout:
    n: 8 # responses per prompt

algorithm:
  adv_estimator: grpo

trainer:
  experiment_name: gspo
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
