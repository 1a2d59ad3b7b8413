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


def load_of(config: Config, prompt: int | None = None, response: int | None = None) -> Load:
    """Return a step's sample counts and lengths. Lengths not given are the config's limits."""
    data = config.data
    if config.generates:
        lengths = _generated_lengths(data, prompt, response)
    else:
        lengths = _given_lengths(data.max_length, prompt, response)
    if config.has_pairs:
        return Load(data.train_batch_size, 2, *lengths, whole_groups=True)
    return Load(data.train_batch_size, config.rollout.n, *lengths)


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
