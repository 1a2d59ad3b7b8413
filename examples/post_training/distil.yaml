# SmolLM2-135M learns from SmolLM2-360M, on its own responses and without a reward.
data:
  train_files: builtin:sums/train
  train_batch_size: 8 # prompts per step
  max_prompt_length: 64
  max_response_length: 16
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim: {lr: 2e-5}
  rollout:
    n: 2 # responses per prompt
distillation:
  enabled: true
  teacher_models:
    teacher_model: {model_path: HuggingFaceTB/SmolLM2-360M-Instruct}
  distillation_loss: {loss_mode: forward_kl_topk, use_task_rewards: false}
trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_training_steps: 12
  experiment_name: sums-distil
  resume_mode: disable
