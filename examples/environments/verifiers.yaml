# SmolLM2-135M plays a taskset that comes with verifiers, which steps any OpenEnv server.
# docs/environments.md has the commands that make ~/verifiers, and that start such a server.
defaults: [dial, _self_]

data:
  train_batch_size: 2
  max_prompt_length: 320
  max_response_length: 2

actor_rollout_ref:
  rollout:
    n: 4
    agent:
      environment: verifiers
      environment_kwargs:
        python: ~/verifiers/bin/python
        env: # verifiers' own [env] section
          taskset:
            id: openenv
            base_url: http://127.0.0.1:8000
            resets: [{seed: 0}, {seed: 1}, {seed: 2}, {seed: 3}, {seed: 4}]
          player: {max_turns: 1}
      max_environments: 1 # The echo server holds one session.

trainer:
  total_training_steps: 2
  test_freq: 2
  experiment_name: verifiers
