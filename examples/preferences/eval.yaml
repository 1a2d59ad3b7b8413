# The true score: the share of sampled answers to held-out sums that are right.
data:
  val_files: builtin:sums/test
  max_prompt_length: 64
  max_response_length: 16
actor_rollout_ref:
  rollout:
    val_kwargs: {temperature: 1.0, n: 4}
trainer:
  n_gpus_per_node: 1
