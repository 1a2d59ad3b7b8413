# DAPO on GSM8K: GRPO with clip-higher, group filtering, an overlong penalty and no KL.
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
    ppo_mini_batch_size: 32 # prompts per update
    optim: {lr: 1e-6, lr_warmup_steps: 10, weight_decay: 0.1}
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 10.0
    loss_agg_mode: token-mean
  rollout:
    n: 16 # responses per prompt

algorithm:
  adv_estimator: grpo
  filter_groups: # generate until the batch is full of groups with right and wrong answers
    enable: true
    metric: acc
    max_num_gen_batches: 10

reward:
  reward_kwargs:
    overlong_buffer_cfg: {enable: true, len: 256, penalty_factor: 1.0}

trainer:
  experiment_name: dapo
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
