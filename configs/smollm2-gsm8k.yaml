# GRPO teaches SmolLM2-1.7B-Instruct GSM8K in a few minutes, on one H200. Run it in the clone's root.
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 128 # prompts per step
  max_response_length: 512

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-1.7B-Instruct
  actor:
    ppo_mini_batch_size: 32 # prompts per update
    optim: {lr: 1e-5}
  rollout:
    n: 8 # responses per prompt
    gpu_memory_utilization: 0.7 # the model has no grouped-query attention, so its KV cache is large

algorithm:
  adv_estimator: grpo

custom_reward_function:
  path: examples/last_number.py

trainer:
  n_gpus_per_node: 1
  experiment_name: smollm2-gsm8k
  total_training_steps: 12
  test_freq: 3
