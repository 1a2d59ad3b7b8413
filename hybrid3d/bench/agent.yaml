- name: sleeper
  _target_: hybrid3d.bench.agent.Sleeper
