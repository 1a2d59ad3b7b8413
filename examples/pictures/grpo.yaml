# GRPO teaches SmolVLM-256M which parts to pick up, from their pictures. run.sh draws those first.
data:
  train_files: checkpoints/hybrid3d/parts/train.parquet
  val_files: checkpoints/hybrid3d/parts/test.parquet
  train_batch_size: 8 # prompts per step
  shuffle: false # The rows' answers alternate, so each small batch has as many of either.
  max_prompt_length: 128
  max_response_length: 4
  mm_processor_kwargs: {do_image_splitting: false} # 64 tokens for a picture, not about 1,000

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
  actor:
    freeze_vision_tower: true # so each picture goes through it once, which a CPU needs
    optim:
      lr: 3e-6 # at 1e-5, one step makes it give the same answer to everything
  rollout:
    n: 16 # responses per prompt

custom_reward_function:
  path: examples/pictures/reward.py

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_epochs: 6
  test_freq: 4
  log_val_generations: 1
  experiment_name: pictures
  resume_mode: disable
