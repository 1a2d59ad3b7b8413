tools:
  - class_name: verl_style_tools.Notes
    config: {type: native, greeting: noted}
    tool_schema:
      type: function
      function:
        name: note
        description: Keeps a note.
        parameters:
          type: object
          properties:
            text: {type: string, description: What to keep.}
          required: [text]
