- name: sleeper
  _target_: benchmarks.peers.verl_agent.Sleeper
