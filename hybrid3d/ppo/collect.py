"""A step's samples: one batch of prompts, or as many as DAPO's group filtering needs."""

from itertools import count, groupby

from hybrid3d.batch.batch import Sample
from hybrid3d.config import Config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.errors import StepError
from hybrid3d.rollout.collector import Generated, Sampler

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
            raise StepError(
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
    values = []
    for sample in (sample for sample in group if sample.trainable and not sample.reward.timed_out):
        reward = sample.reward
        known = {**reward.parts, **reward.details}
        known |= dict.fromkeys(["seq_reward", "seq_final_reward"], reward.score)
        known["score"] = reward.score if reward.rule_score is None else reward.rule_score
        if metric not in known:
            raise StepError(
                f"algorithm.filter_groups.metric={metric}: for {sample.prompt.where} the reward "
                f"returned only {', '.join(['score', *reward.logged])}"
            )
        values.append(known[metric])
    return len(group) == 1 or any(value != values[0] for value in values)
