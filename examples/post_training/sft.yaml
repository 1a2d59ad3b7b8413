# A few steps of supervised fine-tuning show SmolLM2-135M how to answer sums.
data:
  train_files: builtin:sums/train
  val_files: builtin:sums/test
  train_batch_size: 8 # rows per step
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
optim:
  lr: 1e-5
trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_training_steps: 2
  test_freq: 2
  experiment_name: sums-sft
  resume_mode: disable
