# GRPO teaches SmolLM2-135M to multiply by calling a tool. Run it from the checkout's root.
data:
  train_files: builtin:products/train
  val_files: builtin:products/test
  train_batch_size: 4 # prompts per step
  max_prompt_length: 128
  max_response_length: 80 # the model's turns and the tool's reply, together

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 2e-5
  rollout:
    n: 8 # episodes per prompt
    val_kwargs: {temperature: 1.0} # held-out answers are sampled, as in training
    agent:
      default_agent_loop: tool_agent
    multi_turn:
      function_tool_path: examples/calculator/tool.py
      max_assistant_turns: 2

custom_reward_function:
  path: examples/calculator/reward.py

algorithm:
  adv_estimator: grpo

trainer:
  n_gpus_per_node: 1 # a CPU process, where there is no GPU
  total_training_steps: 4
  test_freq: 4
  log_val_generations: 1
  experiment_name: calculator
  resume_mode: disable
