# The task of tool.yaml, with the calculator behind an MCP server.
defaults: [tool, _self_]

actor_rollout_ref:
  rollout:
    multi_turn:
      function_tool_path: null
      mcp_config_path: examples/calculator/mcp.json

trainer:
  experiment_name: calculator-mcp
