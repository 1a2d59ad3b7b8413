# DPO of Qwen2.5-1.5B, on 1 H100. Run it with: hybrid3d dpo dpo.yaml
data:
  train_files: train.parquet # rows with `prompt`, `chosen` and `rejected`
  val_files: test.parquet
  train_batch_size: 64 # pairs per step
  max_length: 4096 # of a prompt and one answer
  max_token_len_per_gpu: 12288 # lower it if memory runs out

model:
  path: Qwen/Qwen2.5-1.5B-Instruct # It is also the reference.

dpo:
  beta: 0.1
  loss_type: sigmoid # or ipo, or simpo

optim:
  lr: 1e-6
  lr_scheduler_type: cosine
  lr_warmup_steps_ratio: 0.05

trainer:
  n_gpus_per_node: 1
  total_epochs: 1
  test_freq: 50
  save_freq: 100
  max_ckpt_to_keep: 2
