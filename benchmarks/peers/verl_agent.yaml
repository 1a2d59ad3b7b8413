- name: sleeper
  _target_: benchmarks.peers.verl_agent.Sleeper
- name: limited
  _target_: benchmarks.peers.verl_agent.Limited
