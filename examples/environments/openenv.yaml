# SmolLM2-135M plays OpenEnv's own echo environment, which rewards a message of ten characters.
# docs/environments.md has the three commands that make ~/openenv and ~/openenv/echo.
defaults: [dial, _self_]

data:
  max_response_length: 2 # Longer answers would all earn the whole reward.

actor_rollout_ref:
  rollout:
    agent:
      environment: openenv
      environment_kwargs:
        command: >-
          ${oc.env:HOME}/openenv/bin/uvicorn --app-dir ${oc.env:HOME}/openenv echo.server.app:app
          --host 127.0.0.1 --port {port} --log-level warning
        prompt: Say something.
        observation_key: echoed_message

trainer:
  experiment_name: openenv
