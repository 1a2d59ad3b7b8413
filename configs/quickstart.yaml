# GRPO teaches SmolLM2-135M to add two digits, on two ranks, with or without a GPU.
data:
  train_files: builtin:sums/train
  val_files: builtin:sums/test
  train_batch_size: 8 # prompts per step
  max_prompt_length: 64
  max_response_length: 16

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 2e-5
    megatron:
      pipeline_model_parallel_size: 2 # two stages train, and become two generation replicas
  rollout:
    n: 8 # responses per prompt
    val_kwargs: {temperature: 1.0, n: 2} # held-out answers are sampled, as in training

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 2 # CPU processes, where there is no GPU
  total_training_steps: 15
  test_freq: 5
  log_val_generations: 1
  experiment_name: quickstart
  resume_mode: disable # start afresh, and move earlier output aside; auto goes on from it
