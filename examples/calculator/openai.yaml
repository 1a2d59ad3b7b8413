# The task of tool.yaml, run by an agent that uses the openai package.
defaults: [tool, _self_]

actor_rollout_ref:
  rollout:
    agent:
      function: examples/calculator/agent.py:solve
    multi_turn:
      function_tool_path: null

trainer:
  experiment_name: calculator-openai
