# GRPO teaches SmolLM2-135M to turn the dial of dial.py. Run it from the checkout's root.
# No data file is named, so each row is a seed for `reset`.
data:
  train_batch_size: 4 # tasks per step
  max_prompt_length: 128
  max_response_length: 32

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 2e-5
  rollout:
    n: 8 # episodes per task
    val_kwargs: {temperature: 1.0} # held-out answers are sampled, as in training
    agent:
      environment: examples/environments/dial.py:Dial
      val_tasks: 32
    multi_turn:
      max_assistant_turns: 1

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_training_steps: 3
  test_freq: 3
  log_val_generations: 1
  experiment_name: dial
  resume_mode: disable
