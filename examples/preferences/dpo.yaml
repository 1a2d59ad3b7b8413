# DPO trains the checkpoint of ../post_training/sft.yaml on the reward model's pairs directly.
data:
  train_files: builtin:sum_preferences/train
  val_files: builtin:sum_preferences/test
  train_batch_size: 8 # pairs per step
model:
  path: checkpoints/hybrid3d/sums-sft/global_step_2
optim:
  lr: 1e-5
dpo:
  beta: 0.5
trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_training_steps: 6
  val_before_train: false
  experiment_name: sums-dpo
  resume_mode: disable
