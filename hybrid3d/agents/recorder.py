"""Answers an episode's requests, through whichever API, and records them as sequences."""

import asyncio
from itertools import count

from hybrid3d.agents.assembly import outputs_of
from hybrid3d.agents.contexts import context_of, fingerprint_of, text_after
from hybrid3d.agents.episode import Episode, LimitReached
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.request import Answer, ChatRequest, Request
from hybrid3d.agents.tool_agent import limits_reached
from hybrid3d.batch.turn import Turn
from hybrid3d.chat.messages import REASONING, Message
from hybrid3d.chat.spelling import with_thought
from hybrid3d.config.schema import MultiTurn


class Recorder:
    """Records all of one episode's requests, and the answers that the agent has received."""

    def __init__(self, episode: Episode, config: MultiTurn) -> None:
        self.chat = episode.chat
        self.reader = episode.reader
        self.answers: list[Answer] = []
        self.refusal = ""  # why a request was last refused at a limit
        self._episode = episode
        self._config = config
        self._abandoned: list[tuple[Request, asyncio.Task[Answer]]] = []
        self._numbers = count()

    @property
    def last_answer(self) -> str:
        """The whole text of the last turn that the agent has received."""
        return self.chat.text(self.answers[-1].turn.tokens.ids.tolist()) if self.answers else ""

    @property
    def began_again(self) -> bool:
        """Whether the answers form several sequences, as those of several episodes would."""
        return len(self.outputs()) > 1

    async def answer(self, request: Request) -> Answer:
        """Return the model's answer. A request that is retried gets the first try's."""
        task = self._take_abandoned(request) or asyncio.create_task(self._sample(request))
        try:
            answer = await asyncio.shield(task)
        except asyncio.CancelledError:  # The client gave up, perhaps during a training step.
            self._abandoned.append((request, task))
            raise
        except LimitReached as error:
            self.refusal = str(error)
            raise
        self.answers.append(answer)
        self._episode.events.update(answer.events)
        return answer

    def count_tokens(self, request: Request) -> int:
        """Count the ids that an answer to this request would be sampled after."""
        return len(context_of(request, self._episode, self.answers).ids)

    def outputs(self) -> list[AgentLoopOutput]:
        """Return the answers as sequences, in which each of their tokens is trained once."""
        outputs = outputs_of([answer.turn for answer in self.answers])
        for output in outputs:
            output.num_turns = 2 * len(self.answers)  # Each answer follows a prompt or a reply.
        return outputs

    def _take_abandoned(self, request: Request) -> "asyncio.Task[Answer] | None":
        for index, (earlier, task) in enumerate(self._abandoned):
            if earlier == request:
                del self._abandoned[index]
                return task
        return None

    async def _sample(self, request: Request) -> Answer:
        sampling = request.sampling | {"max_new_tokens": self._room()}
        if isinstance(request, ChatRequest) and request.tools and request.may_call:
            self.chat.require_calls()
        context = context_of(request, self._episode, self.answers)
        turn = await self._episode.sample(context, sampling)
        ids = turn.tokens.ids.tolist()
        stop_ids = [*self.chat.stop_ids, *turn.sampling.stop_token_ids]
        said = ids[:-1] if turn.finish_reason == "stop" and ids[-1] in stop_ids else ids
        text, stop_string = _up_to_a_stop(text_after(self.chat, context.ids, said), turn)
        message: Message = {}
        events: dict[str, int] = {}
        if isinstance(request, ChatRequest):
            message, events = self._read(request, turn)
        name = f"{self._episode.id}{next(self._numbers):04d}"
        return Answer(
            name, fingerprint_of(request, message), turn, text, stop_string, message, events
        )

    def _room(self) -> int:
        """Count the tokens that the episode may still sample, or raise if it is at a limit."""
        episode = self._episode
        room = episode.max_tokens - sum(turn.length for turn in episode.turns)
        answers = len(self.answers)
        if room < 1 or limits_reached(self._config, answers, max(answers - 1, 0)):
            episode.reached_limit = True
            raise LimitReached("the episode has reached its limit of turns or tokens")
        return room

    def _read(self, request: ChatRequest, turn: Turn) -> tuple[Message, dict[str, int]]:
        """Return a sampled turn as a message, without a stop string, and its events."""
        chat = self.chat
        ids = turn.tokens.ids.tolist()
        parsed = self._episode.transcript.read(turn.prompt_ids, ids, request.tools)
        may_call = bool(request.tools) and request.may_call
        calls = parsed.calls if may_call else []
        message: Message = {"role": "assistant", "content": parsed.content}
        if len(calls) < len(parsed.calls) or not (calls or chat.knows_reasoning):
            message["content"] = chat.text(ids)  # The agent reads the turn itself.
        elif parsed.reasoning and chat.knows_reasoning:
            message[REASONING] = parsed.reasoning
        elif parsed.reasoning:
            message["content"] = with_thought(parsed.reasoning, parsed.content)
        message["content"], _ = _up_to_a_stop(message["content"], turn)
        if not may_call:
            return message, {}
        if not request.may_call_several:
            calls = calls[:1]
        if calls:
            message["content"] = message["content"].strip()
            message["tool_calls"] = calls
        events = {
            "tool_calls": len(calls),
            "dropped_calls": len(parsed.calls) - len(calls),
            "broken_calls": parsed.broken,
        }
        return message, events


def _up_to_a_stop(text: str, turn: Turn) -> tuple[str, str | None]:
    """Return the text before the first of a turn's stop strings, and that string."""
    found = [stop for stop in turn.sampling.stop if stop in text]
    if not found:
        return text, None
    first = min(found, key=text.index)
    return text[: text.index(first)], first
