"""OpenAI's Completions API, whose prompt is a text or token ids, with no chat template."""

from itertools import accumulate
from typing import Any

from pydantic import Field, field_validator
from starlette.responses import Response

from hybrid3d.agents.endpoints import openai_forms as forms
from hybrid3d.agents.endpoints.api import Caller, Json, Route, json_reply
from hybrid3d.agents.endpoints.fields import note_no_effect
from hybrid3d.agents.request import Answer, TextRequest, TokenRequest
from hybrid3d.chat.format import ChatFormat


class TextBody(forms.CompletionBody):
    prompt: str | list[int] = Field(min_length=1)
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_prompt(cls, given: Any) -> Any:
        if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
            return given
        if len(given) > 1:
            raise ValueError("a request may have only one prompt")
        return given[0]


async def create(raw: bytes, caller: Caller) -> Response:
    body = TextBody.model_validate_json(raw)
    if body.logprobs not in (None, 0, 1):
        note_no_effect("logprobs above 1")
    answer = await caller.recorder.answer(_request(body))

    turn = answer.turn
    choice: Json = {
        "index": 0,
        "text": answer.text,
        "logprobs": None,
        "finish_reason": turn.finish_reason,
    }
    if body.logprobs is not None:
        choice["logprobs"] = _log_probs(body, answer, caller.recorder.chat)
    if body.return_token_ids:
        choice["token_ids"] = turn.tokens.ids.tolist()
        choice["prompt_token_ids"] = turn.prompt_ids.tolist()
    head = forms.envelope(f"cmpl-{answer.id}", "text_completion", body)
    if body.stream:
        return forms.streamed(body, answer, head, [{"choices": [choice]}])
    return json_reply(head | {"choices": [choice], "usage": forms.usage(answer)})


def _request(body: TextBody) -> TextRequest | TokenRequest:
    if isinstance(body.prompt, str):
        return TextRequest(body.prompt, body.sampling(), body.add_special_tokens)
    return TokenRequest(body.prompt, body.sampling())


def _log_probs(body: TextBody, answer: Answer, chat: ChatFormat) -> Json:
    tokens = forms.token_texts(answer, chat, body.return_tokens_as_token_ids)
    return {
        "tokens": tokens,
        "token_logprobs": answer.turn.tokens.log_probs.tolist(),
        "text_offset": list(accumulate(map(len, tokens[:-1]), initial=0)),
        "top_logprobs": None,
    }


ROUTES = {"/v1/completions": Route(create, forms.error)}
