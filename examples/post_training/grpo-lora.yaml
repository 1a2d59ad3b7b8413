# GRPO trains LoRA adapters on the checkpoint of sft.yaml.
data:
  train_files: builtin:sums/train
  val_files: builtin:sums/test
  train_batch_size: 8 # prompts per step
  max_prompt_length: 64
  max_response_length: 16
actor_rollout_ref:
  model:
    path: checkpoints/hybrid3d/sums-sft/global_step_2
    lora_rank: 16
  actor:
    optim: {lr: 4e-4}
  rollout:
    n: 8 # responses per prompt
    val_kwargs: {temperature: 1.0, n: 4} # held-out answers are sampled, as in training
algorithm:
  adv_estimator: grpo
trainer:
  n_gpus_per_node: 1
  total_training_steps: 8
  val_before_train: false
  experiment_name: sums-lora
  resume_mode: disable
