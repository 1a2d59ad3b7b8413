"""A step's samples: one batch of prompts, or as many as DAPO's group filtering needs."""

from itertools import count, groupby

from hybrid3d.config import Config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.errors import RunError
from hybrid3d.ppo.batch import Sample
from hybrid3d.ppo.sampler import Generated, Sampler

TRAINING = 0  # the random stream; validation has another


def collect(
    config: Config, feed: PromptFeed, sampler: Sampler, step: int
) -> tuple[Generated | None, int]:
    """The samples, or None if the prompts ran out; and the rounds of generation that it took."""
    filtering, wanted = config.algorithm.filter_groups, config.data.train_batch_size
    kept: list[list[Sample]] = []
    for round_ in count(1):
        if not (prompts := feed.draw()):
            return None, round_
        greedy_too = config.algorithm.adv_estimator == "remax"
        generated = sampler.generate(prompts, config.rollout, [TRAINING, step, round_], greedy_too)
        if not filtering.enable:
            return generated, round_
        generated.wait_for_scores()
        groups = [list(group) for _, group in groupby(generated.samples, lambda s: s.group)]
        kept += [group for group in groups if is_informative(group, filtering.metric)]
        if len(kept) >= wanted:
            break
        if round_ == filtering.max_num_gen_batches:
            raise RunError(
                f"after algorithm.filter_groups.max_num_gen_batches={round_} rounds, only "
                f"{len(kept)} of {wanted} groups have differing scores: the task is too easy or "
                "too hard"
            )
    for number, group in enumerate(kept):
        for sample in group:
            sample.group = number
    return Generated([sample for group in kept[:wanted] for sample in group], lambda: None), round_


def is_informative(group: list[Sample], metric: str) -> bool:
    """Whether the group's responses differ in the metric, or it has only one."""
    rule = "rule_score" if "rule_score" in group[0].details else "score"  # the scorer's own
    key = {"seq_reward": "score", "seq_final_reward": "score", "score": rule}.get(metric, metric)
    scored = [sample for sample in group if sample.trainable and "timed_out" not in sample.details]
    if lacking := [sample for sample in scored if key not in sample.details]:
        raise RunError(
            f"algorithm.filter_groups.metric={metric}: for {lacking[0].prompt.where} the reward "
            f"returned only {', '.join(lacking[0].details)}"
        )
    return len(group) == 1 or any(s.details[key] != scored[0].details[key] for s in scored)
