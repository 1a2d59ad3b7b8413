# PPO trains the same checkpoint on the reward model's scores alone.
data:
  train_files: builtin:sums/train
  train_batch_size: 16 # prompts per step
  max_prompt_length: 64
  max_response_length: 16
actor_rollout_ref:
  model:
    path: checkpoints/hybrid3d/sums-sft/global_step_2
  actor:
    optim: {lr: 1e-5}
reward:
  reward_model:
    enable: true
    model_path: checkpoints/hybrid3d/sums-rm/model
algorithm:
  adv_estimator: gae
trainer:
  n_gpus_per_node: 1
  total_training_steps: 5
  experiment_name: sums-ppo
  resume_mode: disable
