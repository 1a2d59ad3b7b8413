"""Runs a user's function, which talks to the model through the endpoint, as an episode."""

from collections.abc import Callable
from typing import Any

from hybrid3d.agents.endpoints.api import AT_A_LIMIT
from hybrid3d.agents.endpoints.server import Endpoint
from hybrid3d.agents.episode import Episode
from hybrid3d.agents.function import call_function
from hybrid3d.agents.function_workers import RaisedInWorker
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.recorder import Recorder
from hybrid3d.config.schema import MultiTurn
from hybrid3d.errors import RunError

TOO_MANY_TURNS = "MaxTurnsExceeded"  # the OpenAI Agents SDK's error
# The errors that OpenAI's two SDKs raise for an answer that was cut off have one of these texts.
CUT_OFF = (
    "LengthFinishReasonError",
    "finish_reason='length'",
    "`response.incomplete`",
    "Didn't receive a `response.completed` event",
)
SHARED_KEY = (
    "the agent returned without a request under its key, while another episode's key was used for "
    "several conversations. Episodes run at once in one process, so give api_key only to a client "
    "of the episode's own, and not to a global. To leave an episode out, raise an exception"
)


async def run_function(
    function: Callable[..., Any], row: Any, episode: Episode, endpoint: Endpoint, config: MultiTurn
) -> tuple[list[AgentLoopOutput], Any, str]:
    """Return the episode's sequences, the function's result, and the model's last answer."""
    recorder = Recorder(episode, config)
    with endpoint.admitting(recorder) as key:
        arguments = {"row": row, "base_url": endpoint.base_url, "api_key": key}
        try:
            result = await call_function(function, arguments)
        except Exception as error:
            if not _is_about_a_limit(error, episode, recorder):
                raise
            episode.reached_limit = True
            result = None
    outputs = recorder.outputs()
    if not outputs:
        if not recorder.refusal and endpoint.any_caller_began_again():
            raise RunError(SHARED_KEY)
        cause = recorder.refusal or "does it use base_url and api_key, in a client of its own?"
        raise ValueError(f"it got no answer from the model; {cause}")
    return outputs, result, recorder.last_answer


def _is_about_a_limit(error: Exception, episode: Episode, recorder: Recorder) -> bool:
    """Tell whether an error is only an SDK's way of saying that a limit was reached.

    Such an episode must be scored. If it failed, answers that are too long would never be trained.
    """
    name, message = type(error).__name__, str(error)
    if isinstance(error, RaisedInWorker):
        name, message, _ = error.raised
    said = f"{name} {message}"
    if episode.reached_limit and AT_A_LIMIT in said:
        return True
    if not recorder.answers:
        return False
    if name == TOO_MANY_TURNS:
        return True
    cut_off = recorder.answers[-1].turn.finish_reason == "length"
    return cut_off and any(words in said for words in CUT_OFF)
