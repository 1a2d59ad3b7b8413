- name: sleeper
  _target_: hybrid3d.commands.bench.agent.Sleeper
- name: reviser
  _target_: hybrid3d.commands.bench.revising.Reviser
