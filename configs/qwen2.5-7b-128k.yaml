# GRPO on Qwen2.5-7B with 128k tokens, on 8 H100s. Check a change with: hybrid3d plan qwen2.5-7b-128k.yaml
data:
  train_files: ~/data/long/train.parquet # your own prompts; see docs/data.md
  train_batch_size: 16 # prompts per step
  max_prompt_length: 114688
  max_response_length: 16384
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
    enable_gradient_checkpointing: true
    override_config: # The model has 32,768 positions; YaRN stretches them.
      max_position_embeddings: 131072
      rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
  actor:
    ppo_max_token_len_per_gpu: 32768 # times CP, this is the length of a micro-batch
    optim: {lr: 1e-6}
    use_kl_loss: true
    megatron:
      tensor_model_parallel_size: 2
      context_parallel_size: 4
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 2
    gpu_memory_utilization: 0.7 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 1
  n_gpus_per_node: 8
  experiment_name: qwen2.5-7b-128k
  total_epochs: 1
  save_freq: 10
  max_actor_ckpt_to_keep: 2
