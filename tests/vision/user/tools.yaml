tools:
  - class_name: seeing_tools.Flip
    tool_schema: {type: function, function: {name: flip}}
