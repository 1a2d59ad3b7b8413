"""A learned reward model, which reads each chat through its own template and tokenizer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.sample import Sample
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import Message
from hybrid3d.chat.reading import THINK
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import InputError
from hybrid3d.models.classifier import without_padding
from hybrid3d.rewards.responses import RESPONSE_MESSAGES

if TYPE_CHECKING:
    from hybrid3d.training.engine import MegatronEngine


def _render(chat: ChatFormat, prompt: Prompt, response: list[Message]) -> str:
    where = f"{prompt.where}, for the reward model"
    return chat.render(where, chat.prepare(where, [*prompt.messages, *response]))


def prompt_check(chat: ChatFormat) -> Callable[[Prompt], object]:
    """Return a function that checks a prompt against the reward model's chat template.

    It raises an InputError if the template fails on the prompt, or drops or alters a message.
    """
    return lambda prompt: _render(chat, prompt, [{"role": "assistant", "content": "an answer"}])


def text_to_score(chat: ChatFormat, response: Trajectory) -> str:
    """Return a prompt and its response as the reward model's template writes them.

    As in verl, the response's text is one message. But that text runs an episode's turns together,
    and also reasoning and answer where special tokens part them. Those are given as messages, if
    the template can show them.
    """
    text = response.text or ""
    prompt = response.prompt._replace(messages=response.prompt_messages)
    messages = (response.extra_fields or {}).get(RESPONSE_MESSAGES, [])
    if len(messages) > 1 or any(_is_run_together(text, message) for message in messages):
        with suppress(InputError):
            return _render(chat, prompt, messages)
    whole = [*prompt.messages, {"role": "assistant", "content": text}]
    return chat.template.apply(prompt.where, chat.prepare(prompt.where, whole))


def _is_run_together(text: str, message: Message) -> bool:
    """Tell whether a turn's text has lost the special tokens that set its content apart."""
    content = message["content"].strip()
    keeps_markers = THINK.closing in text or message["tool_calls"]
    follows_other_text = text.lstrip().find(content) > 0
    return follows_other_text and not keeps_markers


class RewardModel:
    """Scores responses with a sequence-classification model."""

    def __init__(self, engine: "MegatronEngine", chat: ChatFormat, max_length: int | None) -> None:
        self._engine = engine
        self._chat = chat
        self._max_length = max_length or engine.role.model.max_positions
        self._pad_id = engine.role.model.text_config.get("pad_token_id")

    def score(self, trajectories: Sequence[Trajectory]) -> list[float]:
        """Return the model's score for each response. A collective."""
        world = self._engine.world
        self._refuse_images(trajectories)
        chats = {
            index: self._encode(each)
            for index, each in enumerate(trajectories)
            if each.owner == world.rank
        }
        # Every rank needs a sample's prefix, so that is only the chat's first token.
        own = {index: Sample.at_end(ids).with_prefix_of(1) for index, ids in chats.items()}
        shares = world.gather({index: (each.prefix, each.length) for index, each in own.items()})
        sizes = {index: size for share in shares for index, size in share.items()}
        responses = []
        for index, each in enumerate(trajectories):
            prefix, length = sizes[index]
            sample = own.get(index) or Sample(prefix, length, num_outputs=1)
            responses.append([replace(sample, owner=each.owner, prefix_key=index)])
        batch = Batch(responses, list(range(len(responses))), world)
        return batch.sum_per_response(self._engine.forward(batch)[0]).tolist()

    def _refuse_images(self, trajectories: Sequence[Trajectory]) -> None:
        """Raise on all ranks if a response has seen an image, of which only its owner may know."""
        seeing = (each for each in trajectories if each.images or each.prompt.images)
        own = next((each.prompt.where for each in seeing), "")
        if where := max(self._engine.world.gather(own)):
            raise InputError(
                f"{where}: its episode has an image, and the reward model "
                "(reward.reward_model.enable) reads no images"
            )

    def _encode(self, response: Trajectory) -> np.ndarray:
        (ids,) = self._chat.encode([text_to_score(self._chat, response)])
        ids = without_padding(ids, self._pad_id)
        return np.array(ids[-self._max_length :], np.int32)
