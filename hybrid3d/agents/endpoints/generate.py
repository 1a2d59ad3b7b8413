"""vLLM's API of token ids in and out, which the training client of verifiers calls."""

from pydantic import Field
from starlette.responses import Response

from hybrid3d.agents.endpoints import openai_forms as forms
from hybrid3d.agents.endpoints.api import Caller, Json, Route, json_reply
from hybrid3d.agents.endpoints.fields import note_no_effect, sampling_in
from hybrid3d.agents.request import TokenRequest
from hybrid3d.batch.turn import Tokens


class GenerateBody(forms.CompletionBody):
    token_ids: list[int] = Field(min_length=1)
    sampling_params: Json = Field(default_factory=dict)


async def generate(raw: bytes, caller: Caller) -> Response:
    body = GenerateBody.model_validate_json(raw)
    params = dict(body.sampling_params)
    log_probs = params.pop("logprobs", None)
    if log_probs not in (None, 0, 1):
        note_no_effect("logprobs above 1")
    sampling = body.sampling() | sampling_in(params)
    answer = await caller.recorder.answer(TokenRequest(body.token_ids, sampling))

    choice: Json = {
        "index": 0,
        "token_ids": answer.turn.tokens.ids.tolist(),
        "logprobs": None,
        "finish_reason": answer.turn.finish_reason,
    }
    if log_probs is not None:
        choice["logprobs"] = {"content": _log_probs(answer.turn.tokens)}
    head = {"request_id": answer.id}
    reply: Json = {"choices": [choice]}
    if body.return_token_ids:
        reply["prompt_token_ids"] = body.token_ids
    if body.stream:
        return forms.streamed(body, answer, head, [reply])
    return json_reply(head | reply | {"model": body.model, "usage": forms.usage(answer)})


def _log_probs(tokens: Tokens) -> list[Json]:
    pairs = zip(tokens.ids.tolist(), tokens.log_probs.tolist(), strict=True)
    return [{"token": f"token_id:{token}", "logprob": value} for token, value in pairs]


ROUTES = {"/inference/v1/generate": Route(generate, forms.error)}
