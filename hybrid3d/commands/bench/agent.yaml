- name: sleeper
  _target_: hybrid3d.commands.bench.agent.Sleeper
