# GRPO on GLM-4.5-Air, on 64 H100s. Check a change with: hybrid3d plan glm-4.5-air.yaml
data:
  train_files: ~/data/gsm8k/train.parquet # hybrid3d data gsm8k
  val_files: ~/data/gsm8k/test.parquet
  train_batch_size: 256 # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true
  # GLM-4.5 thinks by default, for thousands of tokens. To train that, set this to true and raise
  # max_response_length to 8192 or more.
  apply_chat_template_kwargs: {enable_thinking: false}

actor_rollout_ref:
  model:
    path: zai-org/GLM-4.5-Air
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 64 # prompts per update
    ppo_max_token_len_per_gpu: 16384 # lower it if memory runs out
    optim: {lr: 1e-6}
    use_kl_loss: true
    router_replay: {mode: R3} # train on the experts that generation chose
    megatron:
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 4
      expert_model_parallel_size: 8
      expert_tensor_parallel_size: 1
  ref:
    megatron: {param_offload: true}
  rollout:
    n: 8 # responses per prompt
    tensor_model_parallel_size: 8
    expert_parallel_size: 8
    gpu_memory_utilization: 0.85 # generation weights and KV cache

algorithm:
  adv_estimator: grpo

trainer:
  nnodes: 8
  n_gpus_per_node: 8
  experiment_name: glm-4.5-air
  total_epochs: 15
  test_freq: 10
  save_freq: 20
  max_actor_ckpt_to_keep: 2
