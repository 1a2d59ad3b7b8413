# GRPO with LoRA on Qwen2.5-7B-Instruct, on 1 H100. Check a change with: hybrid3d plan qwen2.5-7b-lora.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
    lora_rank: 32
    lora_alpha: 32
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    ppo_max_token_len_per_gpu: 8192 # lower it if memory runs out
    optim: {lr: 1e-5}
    use_kl_loss: true
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.8 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 1
  n_gpus_per_node: 1
  experiment_name: qwen2.5-7b-lora
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
