# SmolLM2-135M learns one of reasoning-gym's tasks. First: pip install 'hybrid3d[reasoning-gym]'
defaults: [dial, _self_]

data:
  train_batch_size: 8
  max_prompt_length: 160
  max_response_length: 8

actor_rollout_ref:
  rollout:
    agent:
      environment: reasoning_gym
      environment_kwargs:
        task: needle_haystack
        config: {min_num_statements: 2, max_num_statements: 3}
        system_prompt: Answer with one word.
        shots: 1
      train_tasks: 1000
      val_tasks: 128
    multi_turn:
      max_assistant_turns: null

trainer:
  total_training_steps: 8
  test_freq: 8
  experiment_name: reasoning-gym
