# PPO on GSM8K: a critic gives each token its own baseline.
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

critic: # starts from the actor's weights, unless model.path names others
  optim: {lr: 1e-5}

algorithm:
  adv_estimator: gae
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: true
  kl_ctrl: {type: fixed, kl_coef: 0.001}

# To score with a learned model instead of the rule:
# reward:
#   reward_model: {enable: true, model_path: FOLDER_OR_ID}

trainer:
  experiment_name: ppo
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
