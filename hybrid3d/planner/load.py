"""Describes the samples of one training step, and how they divide into micro-batches."""

from math import ceil
from typing import NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.schema import Data
from hybrid3d.errors import InputError
from hybrid3d.job.role import Budget, Role


class Load(NamedTuple):
    """Gives the number and the typical lengths of the samples in one training step."""

    prompts: int
    samples: int  # per prompt
    prompt_tokens: int
    response_tokens: int
    whole_groups: bool = False  # A prompt's samples must share a micro-batch, as a pair's do.
    image_tokens: int = 0  # among those of a prompt, or of a given row, if the job has a tower
    may_be_shorter: bool = False  # The responses' length is only their limit.

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.response_tokens

    def group_tokens(self, role: Role) -> int:
        """Count the tokens that a model computes for one prompt and all of its responses."""
        if role.share_prompts and role.name != "reward_model":
            return self.prompt_tokens + self.samples * self.response_tokens
        return self.samples * self.length

    def micro_batches(self, role: Role, prompts: int, budget: Budget) -> tuple[int, float]:
        """Return how many micro-batches a DP rank runs for `prompts`, and its tokens in each."""
        sequences = prompts * self.samples / role.layout.cp_groups
        tokens = prompts * self.group_tokens(role) / role.layout.cp_groups
        together = self.samples if self.whole_groups and role.training else 1
        if budget.sequences:
            count = ceil(sequences / max(budget.sequences, together))
        else:
            count = min(
                max(ceil(tokens / budget.tokens), role.layout.pp), ceil(sequences / together)
            )
        return count, max(tokens / count, together * self.length) / role.layout.cp

    def one_pass(self, role: Role, training: bool) -> tuple[int, Budget]:
        """Return the prompts and the micro-batch budget of an update, or of a forward pass."""
        if training and role.training and role.update_budget:
            return role.training.ppo_mini_batch_size, role.update_budget
        return self.prompts, role.forward_budget

    def image_share(self, role: Role) -> float:
        """Return the tokens that the tower makes, for each token that the layers compute."""
        return min(1, self.image_tokens / self.group_tokens(role))

    def most_image_tokens(self, role: Role, training: bool) -> float:
        """Return the most tokens that a rank's tower makes for one micro-batch.

        Shorter responses leave room for more prompts, whose images may then fill the budget. A rank
        runs the tower on every image that reaches into its own rows.
        """
        layout = role.layout
        prompts, budget = self.one_pass(role, training)
        tokens = self.micro_batches(role, prompts, budget)[1] * layout.cp
        images = ceil(tokens / self.group_tokens(role)) * self.image_tokens
        if self.may_be_shorter:
            images = ceil(prompts / layout.cp_groups) * self.image_tokens
            if budget.sequences:
                images = min(images, budget.sequences * self.image_tokens)
        images = min(images, ceil(tokens))
        ranks = layout.cp * (layout.tp if role.parallel.sequence_parallel else 1)
        in_own_rows = (tokens if self.may_be_shorter else images) / ranks
        return min(images, in_own_rows + self.image_tokens)


def load_of(
    config: Config, prompt: int | None = None, response: int | None = None, image: int | None = None
) -> Load:
    """Return a step's sample counts and lengths. Lengths not given are the config's limits.

    Unless `image` says otherwise, images fill the prompts, and given rows of unknown parts.
    """
    data = config.data
    if config.generates:
        lengths = _generated_lengths(data, prompt, response)
    else:
        lengths = _given_lengths(data.max_length, prompt, response)
    room = lengths[0] if config.generates or prompt else sum(lengths)
    if (image or 0) > room:
        raise InputError(f"--image-tokens {image} is over the {room} tokens of a prompt")
    return Load(
        data.train_batch_size,
        2 if config.has_pairs else config.rollout.n,
        *lengths,
        whole_groups=config.has_pairs,
        image_tokens=image or room,
        may_be_shorter=response is None,
    )


def _generated_lengths(data: Data, prompt: int | None, response: int | None) -> tuple[int, int]:
    for name, typical in ("prompt", prompt), ("response", response):
        if (typical or 0) > (limit := getattr(data, f"max_{name}_length")):
            raise InputError(f"--{name}-tokens {typical} is over data.max_{name}_length={limit}")
    return prompt or data.max_prompt_length, response or data.max_response_length


def _given_lengths(limit: int, prompt: int | None, response: int | None) -> tuple[int, int]:
    """Return the lengths of a row's prompt and answer, which have one limit together."""
    prompt = prompt or 1
    response = response or max(1, limit - prompt)
    if prompt + response > limit:
        raise InputError(
            f"--prompt-tokens and --response-tokens: {prompt} + {response} is over "
            f"data.max_length={limit}"
        )
    return prompt, response
